"""A scheduler's ``/metrics``, as Prometheus would read it."""

from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families


class Samples(dict):
    def total(self, name, **labels):
        """None if no sample has these labels."""
        chosen = [s.value for s in self.get(name, ()) if labels.items() <= s.labels.items()]
        return sum(chosen) if chosen or not labels else None


def scrape(port):
    with build_opener(ProxyHandler({})).open(
        f"http://127.0.0.1:{port}/metrics", timeout=60
    ) as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = Samples()
    for sample in (sample for family in families for sample in family.samples):
        samples.setdefault(sample.name, []).append(sample)
    return samples
