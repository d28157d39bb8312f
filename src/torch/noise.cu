// The noise of docs/manifest.md on a GPU. A thread makes two neighbouring elements, and no block spans two rows.

typedef unsigned long long Word;

// u(element, bits) of the formula.
__device__ double uniform(Word key, Word element, unsigned bits) {
  Word word = key + (element + 1) * 0x9E3779B97F4A7C15ull;
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9ull;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EBull;
  word ^= word >> 31;
  // Exact, since the second factor is 2 to the power of -bits.
  return double(word >> (64 - bits)) * __longlong_as_double((1023ll - bits) << 52);
}

// `uniform_bits` is 0 for normal noise. `rows` holds doubles or floats.
extern "C" __global__ void noise(const Word* keys, void* rows, Word width, unsigned blocks_per_row,
                                 unsigned uniform_bits, unsigned is_double) {
  const unsigned row = blockIdx.x / blocks_per_row;
  const Word first = 2 * (Word(blockIdx.x % blocks_per_row) * blockDim.x + threadIdx.x);
  if (first >= width) return;

  const unsigned bits = uniform_bits ? uniform_bits : 53;
  double pair[] = {uniform(keys[row], first, bits), uniform(keys[row], first + 1, bits)};
  if (!uniform_bits) {
    const double radius = sqrt(-2 * log(1 - pair[0]));
    sincos(6.283185307179586 * pair[1], &pair[1], &pair[0]);
    pair[0] *= radius;
    pair[1] *= radius;
  }
  for (int half = 0; half < 2 && first + half < width; ++half) {
    const Word index = row * width + first + half;
    if (is_double) {
      static_cast<double*>(rows)[index] = pair[half];
    } else {
      static_cast<float*>(rows)[index] = float(pair[half]);
    }
  }
}
