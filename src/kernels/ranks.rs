//! Order statistics across an ensemble's members, for many elements at once.
//!
//! A sorting network compares the same two members for every element, so it runs in whole vectors with no branch.

use parking_lot::Mutex;

use super::openmp;

/// The network grows faster than a sort does, and its tile should stay in the cache.
pub const MOST_RANKED_MEMBERS: usize = 1024;
/// Elements that are sorted together.
const TILE: usize = 64;
/// Tiles that a thread takes at a time.
const TASK_TILES: usize = 16;
const SIZE: usize = size_of::<f32>();

/// Each of `members` is a row of little-endian `f32`. For each element, `out` gets the value of each of `ranks`, of
/// which 0 is the smallest. All are NaN if any member's is.
pub fn select_ranks(members: &[&[u8]], ranks: &[usize], out: &mut [u8]) {
    let (network, tile_bytes) = (sorting_network(members.len()), TILE * ranks.len() * SIZE);
    assert!(members.iter().all(|member| member.len() * ranks.len() == out.len()), "the rows are equal");
    let is_large = out.len() > 2 * TASK_TILES * tile_bytes;
    let tasks = Mutex::new(out.chunks_mut(TASK_TILES * tile_bytes).enumerate());
    let next_task = || tasks.lock().next();
    openmp::share(is_large, |_, _| {
        let mut tile = vec![[0.0; TILE]; members.len()];
        while let Some((task, out)) = next_task() {
            for (index, out) in out.chunks_mut(tile_bytes).enumerate() {
                let has_nan = load(members, (task * TASK_TILES + index) * TILE, &mut tile);
                sort(&network, &mut tile);
                for (element, out) in out.chunks_exact_mut(ranks.len() * SIZE).enumerate() {
                    for (&rank, out) in ranks.iter().zip(out.as_chunks_mut().0) {
                        *out = if has_nan[element] { f32::NAN } else { tile[rank][element] }.to_le_bytes();
                    }
                }
            }
        }
    });
}

/// Says which elements have a NaN.
fn load(members: &[&[u8]], first: usize, tile: &mut [[f32; TILE]]) -> [bool; TILE] {
    let mut has_nan = [false; TILE];
    for (member, values) in members.iter().zip(tile) {
        for (value, &bytes) in values.iter_mut().zip(member[first * SIZE..].as_chunks().0) {
            *value = f32::from_le_bytes(bytes);
        }
        has_nan.iter_mut().zip(values).for_each(|(has_nan, value)| *has_nan |= value.is_nan());
    }
    has_nan
}

fn sort(network: &[[usize; 2]], tile: &mut [[f32; TILE]]) {
    for &pair in network {
        let [low, high] = tile.get_disjoint_mut(pair).expect("a comparison is of two members");
        for (low, high) in low.iter_mut().zip(high) {
            let (first, second) = (*low, *high);
            // In this form each is one instruction, which `f32::min` is not.
            *low = if first < second { first } else { second };
            *high = if second < first { first } else { second };
        }
    }
}

/// Batcher's odd-even merge sort, less the comparisons with members past `count`.
fn sorting_network(count: usize) -> Vec<[usize; 2]> {
    let mut network = Vec::new();
    for run in (0..count.next_power_of_two().ilog2()).map(|power| 1 << power) {
        for gap in (0..=usize::ilog2(run)).rev().map(|power| 1 << power) {
            let lows = (0..count.saturating_sub(gap)).filter(|low| (low & gap == 0) == (gap == run));
            let pairs = lows.map(|low| [low, low + gap]);
            network.extend(pairs.filter(|[low, high]| low / (2 * run) == high / (2 * run)));
        }
    }
    network
}

#[cfg(test)]
mod tests {
    use super::super::testing::random;
    use super::*;

    #[test]
    fn every_rank_is_that_of_a_sort_and_nan_spoils_only_its_element() {
        let (mut rng, width) = (fastrand::Rng::with_seed(0), 2 * TILE * TASK_TILES + 3);
        for count in (1..20).chain([50, 64, 100]) {
            let mut members: Vec<_> = (0..count).map(|_| random(&mut rng, width)).collect();
            (members[count / 2][1], members[0][2]) = (f32::NAN, f32::INFINITY);
            let bytes: Vec<Vec<u8>> = members
                .iter()
                .map(|row| row.iter().flat_map(|value| value.to_le_bytes()).collect())
                .collect();
            let mut out = vec![0; width * count * SIZE];
            select_ranks(
                &Vec::from_iter(bytes.iter().map(Vec::as_slice)),
                &Vec::from_iter(0..count),
                &mut out,
            );
            for (element, got) in out.as_chunks().0.chunks(count).enumerate() {
                let mut expected: Vec<_> =
                    members.iter().map(|row| if element == 1 { f32::NAN } else { row[element] }).collect();
                expected.sort_by(f32::total_cmp);
                assert!(
                    got.iter().copied().eq(expected.into_iter().map(f32::to_le_bytes)),
                    "{count}, {element}"
                );
            }
        }
    }
}
