"""What one kind of process starts in another: by name, so that neither imports the other."""

from __future__ import annotations

import operator
import pkgutil
from dataclasses import dataclass
from typing import Any

#: The name of mgknn's plugin in the scheduler, the workers and the nannies alike.
PLUGIN = "mgknn"


@dataclass(frozen=True)
class Named:
    """Unpickles as the function or class ``module:name`` of ``mgknn.cluster``."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"mgknn.cluster.{self.name}",)

    def resolved(self) -> Any:
        return pkgutil.resolve_name(f"mgknn.cluster.{self.name}")


class NewCatalog:
    """Unpickles as a new scheduler plugin. It owns nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (Named("scheduler.catalog:Catalog"),)


ENROL_WORKER = Named("worker.agent:enrol")
NANNY_FOLDER = Named("nanny.warden:folder")
LOOK_AT_WORKER = Named("nanny.warden:look")
KILL_WORKER = Named("nanny.warden:kill")
WRITERS = Named("writer.service:Writers")
