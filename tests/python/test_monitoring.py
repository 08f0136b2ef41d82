"""The dashboard and the alert rules against a real Prometheus, and library calls in the reports."""

import json
import re
import shutil
from urllib.parse import urlencode

import pytest
import tierfs
from rig import MIB, unused_port, wait_until

#: What follows these in brackets are labels, and a name before a bracket is a function.
NOT_SERIES = re.compile(r"\b(by|without|on|ignoring) *\([^)]*\)|\w+ *\(|\[\w+]|\b(and|or|sum)\b")
SELECTOR = re.compile(r"\b[a-zA-Z_]\w*(?:\{[^}]*})?")


def use(folder):
    with tierfs.Client(folder) as client:
        client.put(["block"], [b"kv"]).check()
        assert client.get(["block"]) == [b"kv"]
    (folder / "file").write_bytes(b"kv")
    assert (folder / "file").read_bytes() == b"kv"


class Prometheus:
    """It scrapes one mount, and has loaded the alert rules."""

    def __init__(self, rig, address, rules):
        folder, port = rig.new_folder("prometheus"), unused_port()
        job = {"job_name": "tierfs", "static_configs": [{"targets": [address]}]}
        settings = {
            "global": {"scrape_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [job],
        }
        (folder / "settings.yml").write_text(json.dumps(settings))
        command = [
            "prometheus",
            f"--config.file={folder}/settings.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        self.server = rig.serve(command, port, health="/-/ready")

    def query(self, expression):
        """Raises if it does not parse."""
        answer = self.server.get(f"/api/v1/query?{urlencode({'query': expression})}")
        return answer["data"]["result"]

    def missing_series(self, expression):
        selectors = SELECTOR.findall(NOT_SERIES.sub(" ", expression))
        assert selectors
        return [selector for selector in selectors if not self.query(selector)]


@pytest.fixture(scope="module")
def prometheus(rig, root):
    if not shutil.which("prometheus"):
        pytest.skip("prometheus is not installed")
    mount = rig.mount(
        *("--metrics", "0", "--remote", f"file://{rig.new_folder('remote')}"),
        *("--extra-disk", f"{rig.new_folder('drive')}:{64 * MIB}"),
    )
    tenant = mount.path / 'a "tenant"\\\n'
    tenant.mkdir()
    mount.ctl("set", tenant, "class=cache", "max-size=32M")
    prometheus = Prometheus(rig, mount.status()["metrics"], root / "docs/alerts.yml")

    def has_seen_use():
        use(tenant)
        return prometheus.query("rate(tierfs_directory_hits_total[10m]) > 0")

    wait_until(has_seen_use, "two scrapes", timeout=120, pause=0.25)
    yield prometheus
    rig.dismiss(prometheus.server)
    rig.discard(mount)


def labels_in(result):
    return {label for series in result for label in series["metric"]}


def test_every_panel_of_the_dashboard_has_data(prometheus, root):
    dashboard = json.loads((root / "docs/dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", [])]
    assert len(targets) > 40
    for target in targets:
        query = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "10m")
        assert prometheus.missing_series(query) == []
        result = prometheus.query(query)
        assert result, query
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels_in(result), query
    variable = dashboard["templating"]["list"][-1]["query"]
    series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
    assert label in labels_in(prometheus.query(series))


def test_every_alert_names_series_that_exist(prometheus, root):
    (group,) = prometheus.server.get("/api/v1/rules")["data"]["groups"]
    assert len(group["rules"]) == (root / "docs/alerts.yml").read_text().count("- alert:")
    for rule in group["rules"]:
        assert prometheus.missing_series(rule["query"]) == []
        prometheus.query(rule["query"])


def test_a_misspelt_series_or_label_would_be_found(prometheus):
    wrong = ["tierfs_mises_total", 'tierfs_drive_failed{drive="0"}']
    query = f"sum by (dir) (rate({wrong[0]}[5m])) / {wrong[1]} or up"
    assert prometheus.missing_series(query) == wrong


def test_library_calls_reach_the_access_log_and_the_histograms(rig):
    log = rig.new_folder("log") / "access.log"
    mount = rig.mount("--access-log", log)
    (mount.path / "kv").mkdir()
    small, large = 'odd\n"key"', "deep/large"
    with tierfs.Client(mount.path / "kv") as client:
        client.put([small, large], [b"kv", bytes(3 * MIB)]).check()
        assert client.exists([small, "absent"]).ok == [True, False]
        assert client.get([small]) == [b"kv"]
        client.remove([small]).check()
    requests = mount.status()["requests"]
    mount.stop()
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    calls = {(line["op"], line["path"], line["length"], line["errno"]) for line in lines}
    assert calls >= {
        ("lib_put", f"/kv/{small}", 2, 0),
        ("lib_put", f"/kv/{large}", 3 * MIB, 0),
        ("lib_exists", "/kv/absent", 0, 2),
        ("lib_get", f"/kv/{small}", 2, 0),
        ("lib_remove", f"/kv/{small}", 0, 0),
    }
    counts = [requests[f"lib_{op}"]["count"] for op in ("put", "exists", "get", "remove")]
    assert counts == [2, 2, 1, 1]
    rig.discard(mount)
