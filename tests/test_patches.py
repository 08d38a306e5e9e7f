"""Patches leave torch as it was, however they end."""

import pickle
import sys

import pytest
import torch

from phantomgrad._torch.patches import Patch, PatchSet


class Base:
    def word(self):
        return "base"


class Child(Base):
    pass


def adding(owner, letter):
    return PatchSet([Patch(owner, "word", lambda real: lambda self: real(self) + letter)])


@pytest.fixture(autouse=True)
def _restored():
    original = Base.word
    yield
    assert Base.word is original
    assert "word" not in vars(Child)


def test_sets_may_be_removed_in_any_order():
    first, second = adding(Base, "1"), adding(Base, "2")
    first.install()
    second.install()
    assert Base().word() == "base12"
    first.remove()
    assert Base().word() == "base2"
    second.remove()


def test_a_patch_on_a_subclass_follows_the_patches_on_its_base():
    with adding(Child, "c"):
        with adding(Base, "b"):
            assert Child().word() == "basebc"
        assert Child().word() == "basec"


def test_somebody_elses_later_patch_is_left_in_place():
    original = Base.word
    with adding(Base, "1"):
        Base.word = lambda self: "theirs"
    assert Base().word() == "theirs"
    Base.word = original


def test_an_interrupt_at_any_line_leaves_nothing_behind():
    original = Base.word
    for fatal in range(1, 400):
        lines = iter(range(1, 10**6))

        def interrupt(frame, event, _, lines=lines, fatal=fatal):
            is_inside = frame.f_code.co_name in ("rebuild", "is_overwritten", "inherits_from")
            if is_inside and event == "line" and next(lines) == fatal:
                raise KeyboardInterrupt
            return interrupt

        sys.settrace(interrupt)
        try:
            with adding(Child, "c"), adding(Base, "b"):
                pass
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert (Base.word, "word" in vars(Child)) == (original, False), fatal


@pytest.mark.parametrize(("owner", "name"), [(torch.Tensor, "numpy"), (torch, "frombuffer")])
def test_a_wrapped_builtin_is_pickled_as_itself_even_after_its_removal(owner, name):
    with PatchSet([Patch(owner, name, lambda real: lambda *args: real(*args))]):
        wrapped = getattr(owner, name)
        assert torch.ones(2).numpy().sum() == 2
        during = pickle.dumps(wrapped)
    assert pickle.loads(during) is pickle.loads(pickle.dumps(wrapped)) is getattr(owner, name)
    assert wrapped is not getattr(owner, name)
