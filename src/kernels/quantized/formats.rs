//! ggml's block formats, each as the way to unpack one group of weights.
//!
//! A block is one or two f16 numbers and some 32-bit words. Unpacking does the same to every lane, so the lanes can be
//! the same block of several outputs.

use half::f16;

use super::lanes::{GROUP, GROUP_WORDS, Lanes};
use crate::kernels::simd::LANES;
use crate::kernels::tile::array;
use crate::kernels::weight_type::WeightType;

const NIBBLES: u32 = 0x0f0f_0f0f;
const FIFTH_BITS: u32 = 0x1010_1010;

/// `weight = scale * multiplier * (code - CENTER) + offset`
#[derive(Clone, Copy)]
pub struct Group<L: Lanes> {
    /// Four unsigned bytes in each word.
    pub codes: [L::Word; GROUP_WORDS],
    /// For the first and second half of the group.
    pub multipliers: [L::Word; 2],
    pub scale: L::Float,
    pub offset: L::Float,
}

impl<L: Lanes> Group<L> {
    #[inline(always)]
    fn new(lanes: L, codes: [L::Word; GROUP_WORDS], scale: L::Float) -> Self {
        Self { codes, multipliers: [lanes.multiplier(1); 2], scale, offset: lanes.float(0.0) }
    }
}

/// How a group's products are split, so that each part's sums fit in two `i16`s. Inputs are at most 127 in size, so the
/// sizes of the centred codes in one `i16` may add up to 258.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    /// Sixteen codes of up to 16.
    None,
    /// Eight codes of up to 32.
    Halves,
    /// Each input is `low + 16 * high`, with both at most 8 in size. They are rounded into two planes.
    Nibbles,
}

pub const fn split<F: Format, L: Lanes>() -> Split {
    if L::HAS_WIDE_SUMS && !F::HAS_MULTIPLIERS { Split::None } else { F::SPLIT }
}

/// How many rounded groups each group of inputs becomes.
pub const fn planes<F: Format, L: Lanes>() -> usize {
    if matches!(split::<F, L>(), Split::Nibbles) { 2 } else { 1 }
}

/// The same block of a panel's outputs, seen from the lane `first`.
#[derive(Clone, Copy)]
pub struct Block<'a, L> {
    pub lanes: L,
    pub halves: &'a [[f16; LANES]],
    pub words: &'a [[u32; LANES]],
    pub first: usize,
}

impl<L: Lanes> Block<'_, L> {
    #[inline(always)]
    fn half(&self, index: usize) -> L::Float {
        self.lanes.load_half(&self.halves[index][self.first..])
    }

    #[inline(always)]
    fn word(&self, index: usize) -> L::Word {
        self.lanes.load_word(&self.words[index][self.first..])
    }

    /// From four words, whose low nibbles are the first half of a group and whose high nibbles are the second.
    #[inline(always)]
    fn nibbles(&self, first: usize) -> [L::Word; GROUP_WORDS] {
        array(
            #[inline(always)]
            |at| (self.word(first + at % 4) >> (at / 4 * 4)) & NIBBLES,
        )
    }

    /// From a word of fifth bits, as [`spread_bits`] leaves it, and then four words of nibbles.
    #[inline(always)]
    fn five_bit_codes(&self) -> [L::Word; GROUP_WORDS] {
        let (low, high) = (self.nibbles(1), self.word(0));
        array(
            #[inline(always)]
            |at| low[at] | (if at < 4 { high << (4 - at) } else { high >> (at - 4) }) & FIFTH_BITS,
        )
    }

    /// A group of Q4_K or Q5_K, less any fifth bits. Two groups share eight words, from `codes_at` on.
    #[inline(always)]
    fn k_group(&self, codes_at: usize, index: usize) -> Group<L> {
        // Three words hold eight scales and eight minimums, of six bits each.
        let [scale, minimum] = array(
            #[inline(always)]
            |which| {
                let own = self.word(which) >> (index % 4 * 8);
                let shared = self.word(2) >> (index % 4 * 8 + which * 4);
                self.lanes.to_float(if index < 4 { own & 0x3f } else { shared & 0x0f | (own >> 2) & 0x30 })
            },
        );
        let codes = array(
            #[inline(always)]
            |at| (self.word(codes_at + index / 2 * 8 + at) >> (index % 2 * 4)) & NIBBLES,
        );
        let offset = self.half(1) * self.lanes.float(-1.0) * minimum;
        Group { offset, ..Group::new(self.lanes, codes, self.half(0) * scale) }
    }
}

pub trait Format {
    const TYPE: WeightType;
    /// How many f16 numbers a block has. They come before its words, unless `HALVES_LAST`.
    const HALVES: usize;
    const HALVES_LAST: bool = false;
    /// The code of a weight of zero. A format that has none has an offset instead.
    const CENTER: i16 = 0;
    /// Whether each half of a group has a multiplier of its own.
    const HAS_MULTIPLIERS: bool = false;
    /// For lanes that sum in `i16`s.
    const SPLIT: Split;

    const WORDS: usize = (Self::TYPE.bytes(Self::TYPE.block_len()) - 2 * Self::HALVES) / 4;
    const GROUPS: usize = Self::TYPE.block_len() / GROUP;
    const HAS_OFFSET: bool = Self::CENTER == 0;

    /// Changes a word as it is packed, to suit `unpack`.
    #[inline(always)]
    fn rearrange(_index: usize, word: u32) -> u32 {
        word
    }

    fn unpack<L: Lanes>(block: Block<L>, group: usize) -> Group<L>;
}

/// Evaluates `$body` with `$format` naming the [`Format`] of a quantised type.
macro_rules! with_format {
    ($weight_type:expr, |$format:ident| $body:expr) => {
        with_format!($weight_type, $format, $body, Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4K Q5K Q6K)
    };
    ($weight_type:expr, $format:ident, $body:expr, $($name:ident)*) => {
        match $weight_type {
            $($crate::kernels::WeightType::$name => {
                type $format = $crate::kernels::quantized::formats::$name;
                $body
            })*
            float => unreachable!("{float} is not quantised"),
        }
    };
}
pub(super) use with_format;

/// Moves the bit of weight `4 * word + byte` to bit `word` of that byte, where one shift and mask find a word's four.
fn spread_bits(bits: u32) -> u32 {
    // The product's bytes begin with the nibble's four bits in turn.
    let to_bytes = |nibble: u32| (nibble * 0x0020_4081) & 0x0101_0101;
    (0..GROUP_WORDS).fold(0, |spread, word| spread | to_bytes(bits >> (4 * word) & 15) << word)
}

pub struct Q8_0;

impl Format for Q8_0 {
    const TYPE: WeightType = WeightType::Q8_0;
    const HALVES: usize = 1;
    const CENTER: i16 = 128;
    const SPLIT: Split = Split::Nibbles;

    /// Its codes are stored signed.
    #[inline(always)]
    fn rearrange(_: usize, word: u32) -> u32 {
        word ^ 0x8080_8080
    }

    #[inline(always)]
    fn unpack<L: Lanes>(block: Block<L>, _: usize) -> Group<L> {
        let codes = array(
            #[inline(always)]
            |at| block.word(at),
        );
        Group::new(block.lanes, codes, block.half(0))
    }
}

pub struct Q4_0;

impl Format for Q4_0 {
    const TYPE: WeightType = WeightType::Q4_0;
    const HALVES: usize = 1;
    const CENTER: i16 = 8;
    const SPLIT: Split = Split::None;

    #[inline(always)]
    fn unpack<L: Lanes>(block: Block<L>, _: usize) -> Group<L> {
        Group::new(block.lanes, block.nibbles(0), block.half(0))
    }
}

pub struct Q4_1;

impl Format for Q4_1 {
    const TYPE: WeightType = WeightType::Q4_1;
    const HALVES: usize = 2;
    const SPLIT: Split = Split::None;

    #[inline(always)]
    fn unpack<L: Lanes>(block: Block<L>, group: usize) -> Group<L> {
        Group { offset: block.half(1), ..Q4_0::unpack(block, group) }
    }
}

pub struct Q5_0;

impl Format for Q5_0 {
    const TYPE: WeightType = WeightType::Q5_0;
    const HALVES: usize = 1;
    const CENTER: i16 = 16;
    const SPLIT: Split = Split::None;

    #[inline(always)]
    fn rearrange(index: usize, word: u32) -> u32 {
        if index == 0 { spread_bits(word) } else { word }
    }

    #[inline(always)]
    fn unpack<L: Lanes>(block: Block<L>, _: usize) -> Group<L> {
        Group::new(block.lanes, block.five_bit_codes(), block.half(0))
    }
}

pub struct Q5_1;

impl Format for Q5_1 {
    const TYPE: WeightType = WeightType::Q5_1;
    const HALVES: usize = 2;
    const SPLIT: Split = Split::Halves;

    #[inline(always)]
    fn rearrange(index: usize, word: u32) -> u32 {
        Q5_0::rearrange(index, word)
    }

    #[inline(always)]
    fn unpack<L: Lanes>(block: Block<L>, group: usize) -> Group<L> {
        Group { offset: block.half(1), ..Q5_0::unpack(block, group) }
    }
}

/// 3 words of scales, and 32 of nibbles.
pub struct Q4K;

impl Format for Q4K {
    const TYPE: WeightType = WeightType::Q4K;
    const HALVES: usize = 2;
    const SPLIT: Split = Split::None;

    #[inline(always)]
    fn unpack<L: Lanes>(block: Block<L>, group: usize) -> Group<L> {
        block.k_group(3, group)
    }
}

/// 3 words of scales, 8 of fifth bits, and 32 of nibbles.
pub struct Q5K;

impl Format for Q5K {
    const TYPE: WeightType = WeightType::Q5K;
    const HALVES: usize = 2;
    const SPLIT: Split = Split::Halves;

    #[inline(always)]
    fn unpack<L: Lanes>(block: Block<L>, group: usize) -> Group<L> {
        let low = block.k_group(11, group);
        let codes = array(
            #[inline(always)]
            |at| low.codes[at] | ((block.word(3 + at) >> group) << 4) & FIFTH_BITS,
        );
        Group { codes, ..low }
    }
}

/// 32 words of nibbles, 16 of top bits, and 4 of multipliers. Each half of the block has half of each.
pub struct Q6K;

impl Format for Q6K {
    const TYPE: WeightType = WeightType::Q6K;
    const HALVES: usize = 1;
    const HALVES_LAST: bool = true;
    const CENTER: i16 = 32;
    const HAS_MULTIPLIERS: bool = true;
    const SPLIT: Split = Split::Halves;

    #[inline(always)]
    fn unpack<L: Lanes>(block: Block<L>, group: usize) -> Group<L> {
        let (half, quarter) = (group / 4, group % 4);
        let codes = array(
            #[inline(always)]
            |at| {
                let low = block.word(half * 16 + quarter % 2 * 8 + at) >> (quarter / 2 * 4);
                let top = block.word(32 + half * 8 + at) >> (2 * quarter);
                low & NIBBLES | (top << 4) & 0x3030_3030
            },
        );
        let multipliers = array(
            #[inline(always)]
            |at| block.lanes.multiplier_at(block.word(48 + group / 2), group % 2 * 2 + at),
        );
        Group { multipliers, ..Group::new(block.lanes, codes, block.half(0)) }
    }
}
