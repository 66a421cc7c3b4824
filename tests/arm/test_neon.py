"""The conformance suite on the NEON tasks, under the plugin `emulated_arm`. `make test-platforms` runs it.

Emulation is slow, so most cases are marked slow, and need `ARGS='-m slow'`.
"""

from fnmatch import fnmatchcase

import pytest

from qbackend.backends.cpu.isa import instruction_set
from qbackend.conformance.suite import cases
from qbackend.conformance.testing import parametrized_test

ON_TASKS = ("kernel/*/cpu-vector/*", "operations/*", "model/*")
IN_TORCH = ("*/exact_unpacking",)
QUICK = (
    "kernel/*/float32/every_code",
    "kernel/*/float32/exact_decoding",
    "kernel/*/float32/bias",
    "kernel/*/float32/exact_look_up",
    "kernel/*/float32/degenerate_inputs",
    "kernel/*/float32/guard_bytes",
    "kernel/*/nf4/*/float32/row_counts",
    "kernel/*/nf4/*/float32/batch_invariance",
    "kernel/*/nf4/*/float32/group_sizes",
    "kernel/*/nf4/*/bfloat16/every_code",
    "operations/*/float32/embedding_and_logits",
    "operations/*/float32/*/matches_portable",
    "model/*/nf4/llama",
)
# Other sizes of tasks that the quick cases already run.
NOT_QUICK = ("*/attention_head_*", "*/attention_latent/*", "*/attention_latent_paged/*", "*/attention_odd_sizes_fp8/*")


def matching(chosen, patterns):
    return [case for case in chosen if any(fnmatchcase(case.name, pattern) for pattern in patterns)]


def without(chosen, others):
    return [case for case in chosen if case not in others]


assert instruction_set().name == "neon", "this file needs `-p emulated_arm`"
CASES = matching(cases("cpu"), ON_TASKS)
CASES = without(CASES, matching(CASES, IN_TORCH))
QUICK_CASES = without(matching(CASES, QUICK), matching(CASES, NOT_QUICK))
test_quick_cases = parametrized_test(QUICK_CASES)
test_other_cases = pytest.mark.slow(parametrized_test(without(CASES, QUICK_CASES)))
