"""What the server must compute, worked out without it."""

import ml_dtypes
import numpy as np
import torch


def eager(module, *inputs):
    """One eager step, from arrays to a list of arrays."""
    outputs = module.eval()(*(torch.tensor(array) for array in inputs))
    return [output.detach().numpy() for output in (outputs if isinstance(outputs, tuple) else (outputs,))]


def gru_rollout(gru, x, steps):
    """`y` at every step, as `[rows, steps, 8]`. Each row runs alone."""
    rows = []
    for row in x:
        y, hidden, ys = row[None], np.zeros((1, 16), np.float32), []
        for _ in range(steps):
            y, hidden = eager(gru, y, hidden)
            ys.append(y[0])
        rows.append(ys)
    return np.array(rows)


_MASK = 2**64 - 1
_GAMMA = 0x9E3779B97F4A7C15
_BITS = {np.float64: 53, np.float32: 24, np.float16: 11, ml_dtypes.bfloat16: 8}


def _mix(z):
    """SplitMix64's finaliser."""
    z &= _MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
    return z ^ z >> 31


def _fnv1a(text):
    state = 0xCBF29CE484222325
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 & _MASK
    return state


def uniform_noise(seed, position, name, count, dtype=np.float32):
    key = _mix(_mix(_mix(seed + _GAMMA) ^ position) ^ _fnv1a(name))
    bits = _BITS[dtype]
    words = (_mix(key + (i + 1) * _GAMMA) for i in range(count))
    return np.array([(word >> 64 - bits) / 2**bits for word in words]).astype(dtype)


def normal_noise(seed, position, name, count, dtype=np.float32):
    u = uniform_noise(seed, position, name, count + count % 2, np.float64)
    radius, angle = np.sqrt(-2 * np.log(1 - u[0::2])), 2 * np.pi * u[1::2]
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel()[:count].astype(dtype)
