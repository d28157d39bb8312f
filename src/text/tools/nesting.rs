//! Follows JSON a character at a time, just far enough to see where a value ends.

#[derive(Debug, Clone, Copy, Default)]
pub struct Nesting {
    /// How many objects and lists are open.
    pub depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    /// Just after an object's opening brace.
    pub const IN_OBJECT: Self = Self { depth: 1, in_string: false, escaped: false };

    /// Whether `next` lies outside every string. A string's quotes are part of it.
    pub fn push(&mut self, next: char) -> bool {
        if self.in_string {
            self.in_string = self.escaped || next != '"';
            self.escaped = !self.escaped && next == '\\';
            return false;
        }
        match next {
            '"' => self.in_string = true,
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        !self.in_string
    }
}
