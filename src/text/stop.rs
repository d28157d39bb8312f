//! Finds stop strings in text that arrives in pieces, looking at each byte once.

/// A Knuth-Morris-Pratt matcher.
struct StopString {
    bytes: Vec<u8>,
    /// For each length of prefix, the longest shorter prefix that also ends it.
    borders: Vec<usize>,
    /// The longest prefix that the text ends with.
    matched: usize,
}

impl StopString {
    fn new(text: String) -> Self {
        let mut stop = Self { bytes: text.into_bytes(), borders: vec![0, 0], matched: 0 };
        for length in 1..stop.bytes.len() {
            stop.borders.push(stop.extend(stop.borders[length], stop.bytes[length]));
        }
        stop
    }

    fn extend(&self, mut matched: usize, byte: u8) -> usize {
        while self.bytes.get(matched) != Some(&byte) {
            if matched == 0 {
                return 0;
            }
            matched = self.borders[matched];
        }
        matched + 1
    }
}

pub struct StopStrings(Vec<StopString>);

impl StopStrings {
    pub fn new(strings: Vec<String>) -> Self {
        Self(strings.into_iter().filter(|text| !text.is_empty()).map(StopString::new).collect())
    }

    /// Takes the text's next byte. Returns the length of the longest stop string that ends with it.
    pub fn push(&mut self, byte: u8) -> Option<usize> {
        let mut longest = None;
        for stop in &mut self.0 {
            stop.matched = stop.extend(stop.matched, byte);
            if stop.matched == stop.bytes.len() {
                longest = longest.max(Some(stop.matched));
            }
        }
        longest
    }

    /// How much of the text's end may yet turn out to belong to a stop string.
    pub fn undecided_bytes(&self) -> usize {
        self.0.iter().map(|stop| stop.matched).max().unwrap_or(0)
    }
}
