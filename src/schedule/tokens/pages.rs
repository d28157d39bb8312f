//! The books of a paged KV cache: who holds each page, and which tokens a full one stands for.
//!
//! A full page is named by its tokens and the page before it, and names are compared whole, so a hit is
//! never a collision. Whoever holds a page holds those before it, and lets go from the end. A page is
//! therefore evicted only after all that follow it, and no name outlives the page that it mentions.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Name {
    before: Option<u32>,
    tokens: Arc<[u32]>,
}

#[derive(Debug, Default)]
struct Page {
    holders: u32,
    name: Option<Name>,
    /// Its key in `Pages::idle`, while it is there.
    released: u64,
}

pub(super) struct Pages {
    capacity: usize,
    /// Only those that have ever been used. The rest cost no resident memory.
    touched: Vec<Page>,
    /// Free, with nothing worth keeping.
    blank: Vec<u32>,
    /// Free but named, least recently used first. This is the prefix cache.
    idle: BTreeMap<u64, u32>,
    /// Clients choose the tokens, so this keeps the standard library's keyed hash.
    named: HashMap<Name, u32>,
    releases: u64,
    /// How many idle pages are worth touching new memory for. It grows to the most that were ever held.
    idle_allowance: usize,
}

impl Pages {
    pub fn new(capacity: usize, idle_allowance: usize) -> Self {
        let (touched, blank, idle, named) = Default::default();
        Self { capacity, touched, blank, idle, named, releases: 0, idle_allowance }
    }

    pub fn held(&self) -> usize {
        self.touched.len() - self.blank.len() - self.idle.len()
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// Whether any page from this number on has been used.
    pub fn reaches_past(&self, capacity: usize) -> bool {
        self.touched.len() > capacity
    }

    /// It must not reach past the new capacity.
    pub fn set_capacity(&mut self, capacity: usize) {
        assert!(!self.reaches_past(capacity));
        self.capacity = capacity;
    }

    /// A page to write to. One must be available.
    pub fn take(&mut self) -> u32 {
        let page = self.blank.pop().unwrap_or_else(|| {
            if self.touched.len() < self.capacity && self.idle.len() <= self.idle_allowance {
                self.touched.push(Page::default());
                return self.touched.len() as u32 - 1;
            }
            let (_, oldest) = self.idle.pop_first().expect("the caller checked that a page is available");
            let name = self.touched[oldest as usize].name.take().expect("an idle page has a name");
            self.named.remove(&name);
            oldest
        });
        self.touched[page as usize].holders = 1;
        self.idle_allowance = self.idle_allowance.max(self.held());
        page
    }

    /// Holds the page that has `tokens` after the page `before`, if there is one.
    pub fn share(&mut self, before: Option<u32>, tokens: &[u32]) -> Option<u32> {
        let found = *self.named.get(&Name { before, tokens: tokens.into() })?;
        let page = &mut self.touched[found as usize];
        if page.holders == 0 {
            self.idle.remove(&page.released);
        }
        page.holders += 1;
        Some(found)
    }

    /// Names a page that has just filled, and returns the one to hold from now on: its twin, if it has one.
    pub fn publish(&mut self, page: u32, before: Option<u32>, tokens: &[u32]) -> u32 {
        if let Some(twin) = self.share(before, tokens) {
            self.release(&[page]);
            return twin;
        }
        let name = Name { before, tokens: tokens.into() };
        self.touched[page as usize].name = Some(name.clone());
        self.named.insert(name, page);
        page
    }

    /// Lets go of a sequence's pages, which are in order.
    pub fn release(&mut self, pages: &[u32]) {
        for &number in pages.iter().rev() {
            let page = &mut self.touched[number as usize];
            page.holders -= 1;
            match (page.holders, &page.name) {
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

    /// Panics unless the books agree with `held`: every page of every sequence.
    #[cfg(test)]
    pub fn audit(&self, held: impl Iterator<Item = u32>) {
        let mut holders = vec![0; self.touched.len()];
        held.for_each(|page| holders[page as usize] += 1);
        assert!(self.touched.len() <= self.capacity);
        assert_eq!(self.held(), holders.iter().filter(|&&count| count > 0).count());
        assert_eq!(self.named.len(), self.touched.iter().filter(|page| page.name.is_some()).count());
        for (number, (page, holders)) in (0..).zip(self.touched.iter().zip(holders)) {
            assert_eq!(page.holders, holders, "holders of page {number}");
            assert_eq!(self.blank.contains(&number), holders == 0 && page.name.is_none());
            assert_eq!(self.idle.get(&page.released) == Some(&number), holders == 0 && page.name.is_some());
            match &page.name {
                None => assert!(holders <= 1, "page {number} is shared while it is being written"),
                Some(name) => {
                    assert_eq!(self.named[name], number);
                    assert!(name.before.is_none_or(|before| self.touched[before as usize].name.is_some()));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill_and_release(pages: &mut Pages, token: u32) -> u32 {
        let page = pages.take();
        pages.publish(page, None, &[token]);
        pages.release(&[page]);
        page
    }

    #[test]
    fn the_least_recently_used_page_is_evicted_first() {
        let mut pages = Pages::new(2, 2);
        let [first, second] = [1, 2].map(|token| fill_and_release(&mut pages, token));
        assert_eq!(pages.share(None, &[1]), Some(first));
        pages.release(&[first]);
        assert_eq!(pages.take(), second);
        assert_eq!((pages.share(None, &[1]), pages.share(None, &[2])), (Some(first), None));
    }

    #[test]
    fn unrelated_prompts_do_not_creep_through_a_large_pool() {
        let mut pages = Pages::new(1000, 4);
        let highest = (0..500).map(|token| fill_and_release(&mut pages, token)).max();
        assert_eq!(highest, Some(4));
    }
}
