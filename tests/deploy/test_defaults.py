"""The program, started as the chart's default values say: on IPv4 and with no Redis."""

import time

from release import Release
from support import until


def test_the_pods_start_serve_and_stop_in_time(tmp_path):
    with Release() as release:
        release.start("least", tmp_path, "IPv4")
        api, worker, tenant = release.api, release.worker, release.tenant("acme")
        assert "42" in tenant.calculate("multiply", 6, 7)
        assert "toolway_sessions 1" in worker.metrics()
        assert "toolway_sessions 0" in api.metrics()
        # The Ingress leads to this port.
        assert api.get("http", "/metrics")[0] == 404
        assert worker.get("http", "/v1/servers")[0] == 404

        api.terminate()
        signalled = time.monotonic()
        until(lambda: api.probe("readiness") == 503, 2)
        assert api.probe("liveness") == 200
        assert "13" in tenant.calculate("add", 6, 7)
        assert api.succeeds_within(api.spec["terminationGracePeriodSeconds"] - (time.monotonic() - signalled))
        assert time.monotonic() - signalled >= int(api.env["TOOLWAY_DRAIN_DELAY_SECONDS"])

        worker.terminate()
        assert worker.succeeds_within(worker.spec["terminationGracePeriodSeconds"])
