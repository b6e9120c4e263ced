"""Compiling kernels. Weights are data, so layers and models share their code."""

import threading
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from prunery.engine.calls import Kernel
from prunery.engine.codegen import Function
from prunery.engine.drivers import build_drivers
from prunery.engine.target import Target

DRIVERS = ("run_images", "run_together")
_lock = threading.Lock()
_addresses: dict[Target, dict[Kernel | str, int]] = {}
# Code lives as long as the process. There are only so many kernels, of a few KiB each.
_compiled: list[Any] = []


def target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple)
    return machine.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def build_module(kernels: list[Kernel], target: Target, with_drivers: bool) -> llvm.ModuleRef:
    module = ir.Module()
    module.triple = target.triple
    for number, kernel in enumerate(kernels):
        f = Function(module, target, f"kernel{number}")
        kernel.build(f)
        f.ir.ret_void()
    if with_drivers:
        build_drivers(module, target)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


def addresses(kernels: Iterable[Kernel], target: Target) -> dict[Kernel | str, int]:
    """Where each kernel's code is, and each driver's by its name."""
    with _lock:
        known = _addresses.setdefault(target, {})
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in known]
        if new:
            drivers = () if known else DRIVERS
            machine = target_machine(target)
            code = llvm.create_mcjit_compiler(build_module(new, target, bool(drivers)), machine)
            code.finalize_object()
            _compiled.append(code)
            known |= {each: code.get_function_address(f"kernel{n}") for n, each in enumerate(new)}
            known |= {name: code.get_function_address(name) for name in drivers}
        return known
