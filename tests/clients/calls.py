"""Shorthands for the NumPy client's tests."""

import contextlib

import pytest

from stepserve import RequestError


@contextlib.contextmanager
def fails(code, *words):
    with pytest.raises(RequestError) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    assert all(word in str(caught.value) for word in (code, *words)), caught.value
