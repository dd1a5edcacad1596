import hypothesis
import pytest

from tests import grids

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

collect_ignore = ["core/tensorflow"]  # The recorder needs TensorFlow.


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    cases = yield
    if isinstance(cases, list) and cases and cases[0].get_closest_marker("grid"):
        grids.mark_slow_cases(cases)
    return cases
