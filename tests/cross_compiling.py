"""Compiles the CPU's tasks with LLVM for a processor that the test machine may well lack."""

from importlib import import_module

from llvmlite import binding as llvm
from llvmlite import ir

from qbackend.backends.cpu import isa
from qbackend.backends.cpu.vectors import I64, Emitter, Value

INSTRUCTION_SETS = {each.name: each for each in isa.BEST_FIRST}
# Each instruction set's target triple and processor.
CROSS_TARGETS = {
    "neon": ("aarch64-linux-gnu", "generic"),
    "avx512": ("x86_64-linux-gnu", "skylake-avx512"),
    "avx512-bf16": ("x86_64-linux-gnu", "cooperlake"),
}


def task_module(target, name, dtype, *constants):
    """A module whose one function, `task`, is the task that `get_task` would compile."""
    module_name, function_name = name.split(".")
    task = getattr(import_module(f"qbackend.backends.cpu.tasks.{module_name}"), function_name)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "task")
    builder = ir.IRBuilder(function.append_basic_block())
    task(Emitter(builder, INSTRUCTION_SETS[target], dtype), Value(builder, function.args[0]), *constants)
    builder.ret_void()
    return module


def optimized(target, module):
    """The target's machine, and the module optimized for it at Numba's level."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, processor = CROSS_TARGETS[target]
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=processor, opt=3, reloc="pic", codemodel="small"
    )
    module.triple = triple
    module.data_layout = str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(parsed, passes)
    return machine, parsed


def cross_compile(target, name, dtype, *constants):
    """The assembly of a task."""
    machine, module = optimized(target, task_module(target, name, dtype, *constants))
    return machine.emit_assembly(module)
