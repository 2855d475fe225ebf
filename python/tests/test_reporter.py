"""What the reporter's thread sends."""

import sys
from types import SimpleNamespace

from ebbtide import _api
from ebbtide._reporter import Reporter


def sent(tell):
    reports = []
    reporter = Reporter(SimpleNamespace(Report=reports.append), worker=3)
    tell(reporter)
    reporter.close()
    return reports


def test_a_report_holds_the_latest_facts_and_the_mean_step_time():
    def tell(reporter):
        # Nothing is sent before the first step.
        reporter.expects(50, 4, {20: 8})
        reporter.expects(100, 8, {40: 16})
        reporter.advanced(7, steps=4, seconds=5)

    phases = [_api.Phase(from_step=40, batch=16)]
    step_time = _api.Duration(seconds=1, nanos=250_000_000)
    assert sent(tell) == [
        _api.ReportRequest(
            worker=3, step=7, total_steps=100, batch=8, phases=phases, step_time=step_time
        )
    ]


def test_a_pause_of_no_time_is_still_told():
    (report,) = sent(lambda reporter: reporter.formed(2, pause=0.0))
    assert (report.generation, report.HasField("pause")) == (2, True)


def test_a_run_too_long_for_the_protocol_is_reported_as_of_unknown_length():
    def tell(reporter):
        reporter.expects(10 * sys.maxsize, 2**32, {5 * sys.maxsize: 8})
        reporter.advanced(7)

    assert sent(tell) == [_api.ReportRequest(worker=3, step=7)]
