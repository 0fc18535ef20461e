"""What type checkers, `help`, error messages and subclasses see of the public classes."""

import ast
import copy
import inspect
import pickle
import pydoc
import re
import subprocess
import sys

import pytest

import storages
from storages import EREBuffer, Mixture, PERBuffer, ReplayBuffer, Ring, RolloutBuffer, Sequences
from tests.helpers import count_up, make
from tests.test_docs import ROOT, code_of

PROGRAM = """
from typing import assert_type
from storages import Batch, EREBuffer, PERBuffer, ReplayBuffer, SequenceBatch, Sequences

PERBuffer(n_stepp=3)  # call-arg
EREBuffer(n_stepp=3)  # call-arg
EREBuffer(n_step="3")  # arg-type
EREBuffer(sampler=WithFuture())  # arg-type
buffer = PERBuffer(9, n_step=3)
batch = buffer.sample(2)
batch.nonsense  # attr-defined
assert_type(batch, Batch)
assert_type(EREBuffer(9, sampler=LeastReplayed(), beta=1).get([0]), Batch)
assert_type(next(buffer.generate_batches(1, 2)), Batch)
assert_type(ReplayBuffer(9, sequences=Sequences(2)).sample(2), SequenceBatch)
assert_type(PERBuffer(9, sequences=Sequences(2)).sample(2), SequenceBatch)
assert_type(EREBuffer(9, sequences=Sequences(2)).sample(2), SequenceBatch)
assert_type(EREBuffer(9, view=WithFuture()).sample(2), Pairs)
assert_type(buffer.sample(2, WithFuture()), Pairs)
assert_type(buffer.get([0], WithFuture()), Pairs)
assert_type(next(buffer.generate_batches(1, 2, view=WithFuture())), Pairs)
"""


def test_mypy_knows_arguments_and_batches(tmp_path):
    """The manual's sampler and view come first. Each comment names the error of its line."""
    classes = [code for code in code_of(ROOT / "docs/extending.md") if "\nclass " in code]
    (path := tmp_path / "program.py").write_text(program := "".join(classes) + PROGRAM)
    command = [sys.executable, "-m", "mypy", path]
    output = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE).stdout
    expected = [
        (str(number), code)
        for number, line in enumerate(program.splitlines(), 1)
        for code in re.findall(r"# (\w+-\w+)$", line)
    ]
    assert re.findall(r":(\d+): error: .*\[([\w-]+)\]$", output, re.M) == expected, output


@pytest.mark.parametrize("kind", [ReplayBuffer, PERBuffer, EREBuffer, RolloutBuffer])
def test_help_shows_every_argument(kind):
    arguments = make(kind).settings.keys() - {"batched"}
    arguments |= {"capacity", "envs", "device", "storage_device", "scratch_dir", "seed"}
    arguments |= set() if kind is RolloutBuffer else {"sampler", "view"}
    text = pydoc.render_doc(kind, renderer=pydoc.plaintext)
    signature = re.search(rf"\|  {kind.__name__}\((.*?)\n \| *\n", text, re.S)[1]
    assert set(re.findall(r"(\w+): ", signature)) == arguments and "**" not in signature


CORE = [
    ast.parse(path.read_text())
    for path in (ROOT / "storages").rglob("*.py")
    if path.parent.name not in ("adapters", "distributed", "episodes")
]
NODES = [node for module in CORE for node in ast.walk(module)]
UNSEEN = {node.name for node in NODES if isinstance(node, ast.ClassDef)} - set(storages.__all__)


def unseen_in(messages):
    return [message for message in messages if UNSEEN & set(re.findall(r"\w+", message))]


def test_no_written_message_names_an_unseen_class():
    raised = [part for node in NODES if isinstance(node, ast.Raise) for part in ast.walk(node)]
    messages = [str(part.value) for part in raised if isinstance(part, ast.Constant)]
    assert "StepBuffer" in UNSEEN and len(messages) > 100
    assert not unseen_in(messages)


def errors_of_wrong_calls(function):
    for arguments, options in ([], {"nonsense": 1}), ([None] * 20, {}), ([], {}), ([object()], {}):
        try:
            function(*arguments, **options)
        except (TypeError, ValueError, AttributeError, IndexError, KeyError) as error:
            yield str(error)


EXAMPLES = {
    "replay": lambda: count_up(make(), 9),
    "per": lambda: count_up(make(PERBuffer, sequences=Sequences(2)), 9),
    "ere": lambda: count_up(make(EREBuffer), 9),
    "rollout": lambda: make(RolloutBuffer),
    "ring": lambda: Ring(3),
    "mixture": lambda: Mixture([count_up(make(), 9)], [1]),
    "batch": lambda: count_up(make(), 9).sample(2),
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_pythons_own_errors_name_no_unseen_class(example):
    thing = EXAMPLES[example]()
    messages = [*errors_of_wrong_calls(type(thing))]
    for name in "nonsense", *(name for name in dir(thing) if not name.startswith("_")):
        if inspect.ismethod(member := getattr(thing, name, None)):
            messages += errors_of_wrong_calls(member)
        elif isinstance(inspect.getattr_static(thing, name, None), property):
            messages += errors_of_wrong_calls(lambda value, name=name: setattr(thing, name, value))
        elif member is None:
            messages += errors_of_wrong_calls(lambda name=name: getattr(thing, name))
    assert any("has no attribute 'nonsense'" in message for message in messages)
    assert not unseen_in(messages)


class Mine(EREBuffer):
    __slots__ = "__hidden_slot", "slot", "unset_slot"
    _annotated: int

    def __init__(self, note):
        super().__init__(20, num_proc=1, autoreset="disabled", alpha=0.5)
        self.note, self._private, self.__mangled, self._annotated = note, [2], 3, 4
        self.slot, self.__hidden_slot = [self], 5
        self.itself, self.method, self.same_note = self, self.sample, note

    def hidden(self):
        return self._private, self.__mangled, self._annotated, self.__hidden_slot


class MyRing(Ring):
    pass


class MyRollout(RolloutBuffer):
    pass


@pytest.fixture(params=["deepcopy", "pickle"])
def clone(request):
    return copy.deepcopy if request.param == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))


def test_a_subclass_keeps_all_its_attributes(clone):
    original = count_up(Mine(["note"]), 9)
    twin = clone(original)
    assert type(twin) is Mine and twin.hidden() == ([2], 3, 4, 5)
    assert twin.note == ["note"] and twin.note is twin.same_note is not original.note
    assert twin.itself is twin.slot[0] is twin.method.__self__ is twin
    assert not hasattr(twin, "unset_slot") and vars(twin).keys() == vars(original).keys()
    assert twin.method(50).idxs.tolist() == original.sample(50).idxs.tolist()


@pytest.mark.parametrize("build", [lambda: MyRing(3), lambda: make(MyRollout)])
def test_so_does_a_subclass_of_a_ring_or_a_rollout(build, clone):
    original = build()
    original._private, original.itself = 1, original
    twin = clone(original)
    assert type(twin) is type(original) and twin._private == 1 and twin.itself is twin
