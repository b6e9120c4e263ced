"""Compiling kernels. Weights are data, so layers and models share their code."""

from functools import partial

import llvmlite.binding as llvm

from prunery_runtime.engine.kernels.builder import POINTER, Kernel, Value, argument_kinds
from prunery_runtime.engine.running.drivers import DRIVERS, define_drivers
from prunery_runtime.engine.running.llvm_builder import LlvmBuilder
from prunery_runtime.engine.target import Target

# Object code, and a function's name in it.
Function = tuple[bytes, str]
_functions: dict[Target, dict[Kernel | str, Function]] = {}
# Code lives as long as the process. There are only so many kernels, of a few KiB each.
_linked: dict[bytes, llvm.ExecutionEngine] = {}


def target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(target.triple)
    return machine.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def build_module(kernels: list[Kernel], target: Target, with_drivers: bool) -> llvm.ModuleRef:
    f = LlvmBuilder(target)

    def body(kernel: Kernel, arena: Value, words: Value) -> None:
        kinds = enumerate(argument_kinds(kernel).items())
        kernel.build(f, arena, **{name: f.load(words + 8 * n, kind) for n, (name, kind) in kinds})

    for number, kernel in enumerate(kernels):
        f.define(f"kernel{number}", [POINTER, POINTER], partial(body, kernel))
    if with_drivers:
        define_drivers(f)
    return llvm.parse_assembly(f'target triple = "{target.triple}"\n{f.text()}')


def compiled(kernels: list[Kernel], target: Target) -> dict[Kernel | str, Function]:
    """Each kernel's code, and each driver's by its name."""
    known = _functions.get(target, {})
    if new := [kernel for kernel in kernels if kernel not in known]:
        drivers = () if known else DRIVERS
        code = target_machine(target).emit_object(build_module(new, target, bool(drivers)))
        names = {each: f"kernel{n}" for n, each in enumerate(new)} | {d: d for d in drivers}
        known = _functions[target] = known | {each: (code, name) for each, name in names.items()}
    wanted: list[Kernel | str] = [*kernels, *DRIVERS]
    return {each: known[each] for each in wanted}


def address(function: Function, target: Target) -> int:
    code, name = function
    if code not in _linked:
        linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        linker.add_object_file(llvm.ObjectFileRef.from_data(code))
        linker.finalize_object()
        _linked[code] = linker
    return _linked[code].get_function_address(name)
