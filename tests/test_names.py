"""What holds for every public name."""

import inspect

import pytest

import jaccum


@pytest.mark.parametrize("name", jaccum.__all__)
def test_the_source_can_be_inspected(name):
    source = inspect.getsource(getattr(jaccum, name))
    assert f"def {name}(" in source or f"class {name}" in source
