"""Bytes at the very start or end of a mapping with nothing beside it, so a stray access faults."""

import ctypes
import mmap
from contextlib import ExitStack
from types import SimpleNamespace

import torch

# Further than any tile reaches.
GAP = 2**26


def rounded_up(size, unit):
    return -(-size // unit) * unit


def host_mapping(size, cleanup: ExitStack):
    size = rounded_up(size, mmap.PAGESIZE)
    region = mmap.mmap(-1, size + 2 * GAP, flags=mmap.MAP_PRIVATE)
    mapping = torch.frombuffer(region, dtype=torch.uint8, count=size, offset=GAP)
    for gap in (mapping.data_ptr() - GAP, mapping.data_ptr() + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(gap), ctypes.c_size_t(GAP), 0) == 0
    return mapping


def gpu_mapping(size, cleanup: ExitStack):
    from cuda.bindings import driver

    def checked(function, *arguments):
        status, *results = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS, (function.__name__, status)
        return results[0] if results else None

    torch.cuda.synchronize()  # Which makes a context current, on autograd's thread too.
    kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    for location in (kind.location, access.location):
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = torch.cuda.current_device()
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE

    size = rounded_up(size, 2**21)
    reserved = int(checked(driver.cuMemAddressReserve, size + 2 * GAP, 0, 0, 0))
    pages, address = checked(driver.cuMemCreate, size, kind, 0), reserved + GAP
    checked(driver.cuMemMap, address, size, 0, pages, 0)
    checked(driver.cuMemRelease, pages)
    checked(driver.cuMemSetAccess, address, size, [access], 1)
    cleanup.callback(checked, driver.cuMemAddressFree, reserved, size + 2 * GAP)
    cleanup.callback(checked, driver.cuMemUnmap, address, size)
    cleanup.callback(torch.cuda.synchronize)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
