"""Random numbers as a hash of a key and of global coordinates, so that no layout can change them."""

import hashlib
import math

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def make_key(seed: int, name: str, device: torch.device) -> Tensor:
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest()
    return torch.tensor([int.from_bytes(digest[:4]), int.from_bytes(digest[4:])], device=device)


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit values. They are held in int64, where these products cannot overflow."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW
    return x ^ (x >> 15)


def random_bits(key: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """32 bits for each (row, column). Rows may use 63 bits, and no two of them share a stream."""
    first = _mix((rows & _LOW) ^ key[0])
    # Inverted, or the column that equals a row's high half would cancel it below.
    second = _mix(first ^ _mix((rows >> 32) ^ key[1] ^ _LOW))
    return _mix(_mix(first[:, None] ^ _mix(columns ^ key[1])) ^ second[:, None])


def normal(key: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    # In fp64, so that the last bit in which a CPU's and a GPU's erfinv differ is rounded away.
    uniform = random_bits(key, rows, columns).double().sub_(2**31 - 0.5).mul_(2.0**-31)
    return uniform.erfinv_().mul_(math.sqrt(2)).float()


def dropout(x_TH: Tensor, key: Tensor, token_ids_T: Tensor, probability: float) -> Tensor:
    bits = random_bits(key, token_ids_T, torch.arange(x_TH.shape[1], device=x_TH.device))
    return torch.where(bits >= probability * 2.0**32, x_TH / (1 - probability), 0)
