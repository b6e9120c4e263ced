"""Compiling kernels. Weights are data, so layers and models share their code."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import llvmlite.binding as llvm

from prunery_runtime.engine.kernels.builder import POINTER, Kernel, Value, argument_kinds
from prunery_runtime.engine.running.drivers import DRIVERS, define_drivers
from prunery_runtime.engine.running.llvm_builder import LlvmBuilder
from prunery_runtime.engine.target import Target

_addresses: dict[Target, dict[Kernel | str, int]] = {}
# Code lives as long as the process. There are only so many kernels, of a few KiB each.
_compiled: list[Any] = []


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


def addresses(kernels: Iterable[Kernel], target: Target) -> dict[Kernel | str, int]:
    """Where each kernel's code is, and each driver's by its name."""
    known = _addresses.get(target, {})
    if new := [kernel for kernel in kernels if kernel not in known]:
        drivers = () if known else DRIVERS
        module = build_module(new, target, bool(drivers))
        code = llvm.create_mcjit_compiler(module, target_machine(target))
        code.finalize_object()
        _compiled.append(code)
        names = {each: f"kernel{n}" for n, each in enumerate(new)} | {d: d for d in drivers}
        known = known | {each: code.get_function_address(name) for each, name in names.items()}
        _addresses[target] = known
    return known
