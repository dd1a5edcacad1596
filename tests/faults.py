"""Plants a fault for every public keyword, and lists those that no test notices.

    python -m pytest -p tests.faults

When a passing test has given a keyword, it is run again with that keyword ignored.
"""

import functools
import inspect

import optax
import pytest

import jaccum
import jaccum.nnx
import jaccum.testing

known, noticed, given = set(), set(), set()
planted = [None]


def keywords_of(fun):
    parameters = inspect.signature(fun).parameters.values()
    optional = {p.name: p.default for p in parameters if p.default is not p.empty}
    return optional | {p.name: None for p in parameters if p.name == "microbatch_size"}


def watch(label, fun, defaults=None):
    defaults, signature = defaults or keywords_of(fun), inspect.signature(fun)
    known.update(f"{label}({name}=)" for name in defaults)

    @functools.wraps(fun)
    def watched(*args, **kwargs):
        positions = dict(zip(signature.parameters, range(len(args)), strict=False))
        args = list(args)
        for name, default in defaults.items():
            holder, at = (
                (kwargs, name) if name in kwargs else (args, positions.get(name))
            )
            if at is not None and holder[at] is not default:
                given.add(f"{label}({name}=)")
                if planted[0] == f"{label}({name}=)":
                    holder[at] = default
        return fun(*args, **kwargs)

    return watched


def watch_all():
    options = keywords_of(jaccum.value_and_grad)
    step = type(jaccum.train_step(abs, jaccum.lazy(optax.identity())))
    step.__call__ = watch("step", step.__call__)
    jaccum.train_step = watch(
        "train_step", jaccum.train_step, options | keywords_of(jaccum.train_step)
    )
    jaccum.nnx.value_and_grad = watch("nnx.value_and_grad", jaccum.nnx.value_and_grad)
    step = type(jaccum.nnx.train_step(abs))
    step.__call__ = watch("nnx.step", step.__call__)
    jaccum.nnx.train_step = watch("nnx.train_step", jaccum.nnx.train_step)
    for name in set(jaccum.__all__) - {"train_step"}:
        if inspect.isfunction(fun := getattr(jaccum, name)):
            setattr(jaccum, name, watch(name, fun))
    for owner, names in [
        (jaccum.ConditionalAccumulator, ["__init__", "apply_grad", "take_grad"]),
        (jaccum.Loss, ["__init__"]),
        (jaccum.testing.Strategy, ["run"]),
    ]:
        for name in names:
            setattr(
                owner, name, watch(f"{owner.__name__}.{name}", getattr(owner, name))
            )
    accumulate = jaccum.accumulate

    @functools.wraps(accumulate)
    def with_watched_update(*args, **kwargs):
        tx = accumulate(*args, **kwargs)
        watched = tx._replace(update=watch("update", tx.update))
        vars(watched).update(vars(tx))
        return watched

    jaccum.accumulate = with_watched_update
    with_watched_update(optax.identity(), 1)  # Makes `update`'s keywords known.


def pytest_configure():
    watch_all()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    given.clear()
    result = yield
    # A test of an error shows that a keyword is read, and not that it has its effect.
    source = inspect.getsource(inspect.unwrap(pyfuncitem.obj))
    fixtures = {"tmp_path", "monkeypatch", "caplog"} & {*pyfuncitem.fixturenames}
    shrinks = hasattr(pyfuncitem.obj, "hypothesis")  # For minutes, once it fails.
    if fixtures or shrinks or ("raises" in source and "assert" not in source):
        return result
    names = inspect.signature(pyfuncitem.obj).parameters
    for planted[0] in sorted(
        given - noticed - {"ConditionalAccumulator.take_grad(timeout=)"}
    ):
        try:
            pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in names})
        except (Exception, pytest.fail.Exception):
            noticed.add(planted[0])
            pyfuncitem.user_properties.append(("noticed", planted[0]))
    planted[0] = None
    return result


def pytest_runtest_logreport(report):
    noticed.update(x for name, x in report.user_properties if name == "noticed")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{len(noticed)} of {len(known)} faults were noticed.")
    for fault in sorted(known - noticed):
        terminalreporter.write_line(f"Survived: {fault}")


def pytest_runtest_setup(item):
    if isinstance(item, pytest.Function) and ".filename" in inspect.getsource(item.obj):
        pytest.skip("It checks a warning's line, which `watch` moves.")
