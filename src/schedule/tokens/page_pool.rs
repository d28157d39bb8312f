//! Who holds each page of the KV cache, and which tokens each full page contains.
//!
//! A full page is found by its key: its tokens and the page before it. Keys are compared whole, so a hit is never a
//! hash collision. A sequence releases its pages from last to first, so a page is evicted only after all that follow
//! it, and no key refers to a page that has been reused.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct PrefixKey {
    before: Option<u32>,
    tokens: Arc<[u32]>,
}

#[derive(Debug, Default)]
struct Page {
    holders: u32,
    key: Option<PrefixKey>,
    /// Its index in `PagePool::idle`, while it is there.
    released: u64,
}

pub(super) struct PagePool {
    capacity: usize,
    /// Only those that have ever been used. The rest cost no resident memory.
    pages: Vec<Page>,
    /// Free, with nothing worth keeping.
    blank: Vec<u32>,
    /// Free but still found by their keys, least recently used first. This is the prefix cache.
    idle: BTreeMap<u64, u32>,
    /// Clients choose the tokens, so this keeps the standard library's keyed hash.
    by_key: HashMap<PrefixKey, u32>,
    releases: u64,
    /// With more idle pages than this, one is evicted before a new page is used. It grows to the most ever held.
    idle_allowance: usize,
}

impl PagePool {
    pub fn new(capacity: usize, idle_allowance: usize) -> Self {
        let (pages, blank, idle, by_key) = Default::default();
        Self { capacity, pages, blank, idle, by_key, releases: 0, idle_allowance }
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.blank.len() - self.idle.len()
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// Whether any page from this number on has been used.
    pub fn has_used_beyond(&self, capacity: usize) -> bool {
        self.pages.len() > capacity
    }

    /// No page beyond the new capacity may have been used.
    pub fn set_capacity(&mut self, capacity: usize) {
        assert!(!self.has_used_beyond(capacity));
        self.capacity = capacity;
    }

    /// A page to write to. One must be available.
    pub fn take(&mut self) -> u32 {
        let page = self.blank.pop().unwrap_or_else(|| {
            if self.pages.len() < self.capacity && self.idle.len() <= self.idle_allowance {
                self.pages.push(Page::default());
                return self.pages.len() as u32 - 1;
            }
            let (_, oldest) = self.idle.pop_first().expect("the caller checked that a page is available");
            let key = self.pages[oldest as usize].key.take().expect("an idle page has a key");
            self.by_key.remove(&key);
            oldest
        });
        self.pages[page as usize].holders = 1;
        self.idle_allowance = self.idle_allowance.max(self.held());
        page
    }

    /// Holds the page that has `tokens` after the page `before`, if there is one.
    pub fn share(&mut self, before: Option<u32>, tokens: &[u32]) -> Option<u32> {
        let found = *self.by_key.get(&PrefixKey { before, tokens: tokens.into() })?;
        let page = &mut self.pages[found as usize];
        if page.holders == 0 {
            self.idle.remove(&page.released);
        }
        page.holders += 1;
        Some(found)
    }

    /// Makes a page that has just filled shareable. Returns the page to hold from now on, which is an
    /// earlier one if that has the same key.
    pub fn cache_full_page(&mut self, page: u32, before: Option<u32>, tokens: &[u32]) -> u32 {
        if let Some(twin) = self.share(before, tokens) {
            self.release(&[page]);
            return twin;
        }
        let key = PrefixKey { before, tokens: tokens.into() };
        self.pages[page as usize].key = Some(key.clone());
        self.by_key.insert(key, page);
        page
    }

    /// Releases a sequence's pages, which are in order.
    pub fn release(&mut self, pages: &[u32]) {
        for &number in pages.iter().rev() {
            let page = &mut self.pages[number as usize];
            page.holders -= 1;
            match (page.holders, &page.key) {
                (0, None) => self.blank.push(number),
                (0, Some(_)) => {
                    self.releases += 1;
                    page.released = self.releases;
                    self.idle.insert(self.releases, number);
                }
                _ => {}
            }
        }
    }

    /// The tokens by which others can find a page, if they can.
    #[cfg(test)]
    pub fn shared_tokens(&self, page: u32) -> Option<&[u32]> {
        self.pages[page as usize].key.as_ref().map(|key| &*key.tokens)
    }

    /// Panics unless the books agree with `held`: every page of every sequence.
    #[cfg(test)]
    pub fn audit(&self, held: impl Iterator<Item = u32>) {
        let mut holders = vec![0; self.pages.len()];
        held.for_each(|page| holders[page as usize] += 1);
        assert!(self.pages.len() <= self.capacity);
        assert_eq!(self.held(), holders.iter().filter(|&&count| count > 0).count());
        assert_eq!(self.by_key.len(), self.pages.iter().filter(|page| page.key.is_some()).count());
        for (number, (page, holders)) in (0..).zip(self.pages.iter().zip(holders)) {
            assert_eq!(page.holders, holders, "holders of page {number}");
            assert_eq!(self.blank.contains(&number), holders == 0 && page.key.is_none());
            assert_eq!(self.idle.get(&page.released) == Some(&number), holders == 0 && page.key.is_some());
            match &page.key {
                None => assert!(holders <= 1, "page {number} is shared while it is being written"),
                Some(key) => {
                    assert_eq!(self.by_key[key], number);
                    assert!(key.before.is_none_or(|before| self.pages[before as usize].key.is_some()));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill_and_release(pool: &mut PagePool, token: u32) -> u32 {
        let page = pool.take();
        pool.cache_full_page(page, None, &[token]);
        pool.release(&[page]);
        page
    }

    #[test]
    fn the_least_recently_used_page_is_evicted_first() {
        let mut pool = PagePool::new(2, 2);
        let [first, second] = [1, 2].map(|token| fill_and_release(&mut pool, token));
        assert_eq!(pool.share(None, &[1]), Some(first));
        pool.release(&[first]);
        assert_eq!(pool.take(), second);
        assert_eq!((pool.share(None, &[1]), pool.share(None, &[2])), (Some(first), None));
    }

    #[test]
    fn unrelated_prompts_do_not_creep_through_a_large_pool() {
        let mut pool = PagePool::new(1000, 4);
        let highest = (0..500).map(|token| fill_and_release(&mut pool, token)).max();
        assert_eq!(highest, Some(4));
    }
}
