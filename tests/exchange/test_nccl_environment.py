"""NCCL reads its variables once in a process."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mgknn.cluster.protocol.transports import nccl_binding
from mgknn.cluster.protocol.transports.nccl_binding import Environment
from mgknn.cluster.protocol.transports.nccl_rule import Fabric, Offer, fabric_for

LOOPBACK = Fabric(loopback=True, shared_gpus=False)


@pytest.fixture
def environ(monkeypatch):
    monkeypatch.setattr(
        nccl_binding, "os", SimpleNamespace(environ=(variables := {}), urandom=os.urandom)
    )
    return variables


def test_the_variables_are_there_only_until_nccl_has_read_them(environ):
    (environment := Environment()).choose(Fabric(loopback=True, shared_gpus=True))
    environment.show()
    first = dict(environ)
    assert first.keys() == {"NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE", "NCCL_HOSTID"}
    environment.hide()
    assert not environ
    # That group failed to form, and NCCL may have read only some of them.
    environment.choose(Fabric(loopback=False, shared_gpus=False))
    environment.show()
    assert environ == first
    environment.hide(read=True)
    environment.show()
    assert (environ, environment.bound) == ({}, Fabric(loopback=True, shared_gpus=True))


def test_the_operators_values_stand(environ):
    environ.update(theirs := {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_HOSTID": "a"})
    (environment := Environment()).choose(Fabric(loopback=True, shared_gpus=True))
    environment.show()
    assert environ == theirs
    environment.hide(read=True)
    assert (environ, environment.bound.loopback) == (theirs, False)


def test_a_worker_bound_to_loopback_joins_no_group_across_hosts():
    old, new = Offer("a", "0", trusts_fabric=True, bound=LOOPBACK), Offer("b", "1", "", True)
    assert fabric_for("auto", {"old": old, "new": new}) is None
    with pytest.raises(ValueError, match=r"worker old .*loopback.*Restart"):
        fabric_for("nccl", {"old": old, "new": new})
    assert fabric_for("auto", {"old": old, "new": replace(new, host="a")}) is not None
