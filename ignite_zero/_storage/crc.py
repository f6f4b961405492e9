"""Computing the CRC-32 of a whole from its pieces: it is the xor of their CRCs, each shifted by the bytes after it."""

import functools

_POLYNOMIAL = 0xEDB88320


def shifted(crc: int, nbytes: int) -> int:
    """Return what a piece with this CRC contributes to a whole in which ``nbytes`` follow it."""
    if not crc or not nbytes:
        return crc
    return _multiply(crc, _shift_by(nbytes))


def _multiply(first: int, second: int) -> int:
    """Multiply two polynomials modulo that of CRC-32. The highest bit stands for 1."""
    product = 0
    for bit in reversed(range(32)):
        if first >> bit & 1:
            product ^= second
        carry = second & 1
        second >>= 1  # multiplies by x
        if carry:
            second ^= _POLYNOMIAL
    return product


@functools.lru_cache(maxsize=4096)
def _shift_by(nbytes: int) -> int:
    """Return the factor for ``nbytes`` following bytes: x to the power of their number of bits."""
    if nbytes <= 1:
        return 1 << (31 - 8 * nbytes)
    half = _shift_by(nbytes // 2)
    return _multiply(_multiply(half, half), _shift_by(nbytes % 2))
