//! Lets gRPC's C core (Python, C++, Ruby) call over a Unix socket with its default settings.
//!
//! It sends the socket's percent-encoded path as `:authority`, and h2 resets any stream whose authority
//! holds a `%`. Nothing here reads the authority, so each `%` is overwritten on its way in. Lengths do
//! not change, so both ends' header tables stay in step.

const PREFACE_BYTES: usize = 24;
const FRAME_HEADERS: u8 = 1;
/// The C core writes the name out in full, after its length, and compresses neither it nor the value.
const NAME: &[u8] = b"\x0a:authority";

/// Its state is where it stands in the client's bytes.
#[derive(Clone, Copy)]
pub enum AuthorityFilter {
    Skipping(usize),
    FrameHeader { seen: usize, length: usize, kind: u8 },
    Headers { left: usize, field: Field },
}

#[derive(Clone, Copy)]
pub enum Field {
    /// So much of `NAME` has matched.
    Name(usize),
    Length,
    /// A length of 127 or more goes on in groups of seven bits.
    LongLength {
        length: usize,
        shift: u32,
    },
    Value(usize),
}

const NEXT_FRAME: AuthorityFilter = AuthorityFilter::FrameHeader { seen: 0, length: 0, kind: 0 };

impl Field {
    fn step(self, byte: &mut u8) -> Self {
        match (self, *byte) {
            (Self::Name(seen), byte) if byte == NAME[seen] && seen + 1 == NAME.len() => Self::Length,
            (Self::Name(seen), byte) if byte == NAME[seen] => Self::Name(seen + 1),
            (Self::Length, 127) => Self::LongLength { length: 127, shift: 0 },
            (Self::Length, length @ 1..127) => Self::Value(length.into()),
            (Self::LongLength { length, shift: shift @ ..14 }, more) => {
                let length = length + (usize::from(more & 127) << shift);
                if more < 128 { Self::Value(length) } else { Self::LongLength { length, shift: shift + 7 } }
            }
            (Self::Value(left @ 1..), found) => {
                *byte = if found == b'%' { b'-' } else { found };
                Self::Value(left - 1)
            }
            (_, byte) => Self::Name(usize::from(byte == NAME[0])),
        }
    }
}

impl AuthorityFilter {
    pub const START: Self = Self::Skipping(PREFACE_BYTES);

    /// Takes the client's next bytes.
    pub fn apply(&mut self, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            let (next, used) = match *self {
                Self::Skipping(0) | Self::Headers { left: 0, .. } => (NEXT_FRAME, 0),
                Self::Skipping(left) => {
                    (Self::Skipping(left.saturating_sub(bytes.len())), left.min(bytes.len()))
                }
                Self::FrameHeader { seen: 9, length, kind: FRAME_HEADERS } => {
                    (Self::Headers { left: length, field: Field::Name(0) }, 0)
                }
                Self::FrameHeader { seen: 9, length, .. } => (Self::Skipping(length), 0),
                Self::FrameHeader { seen, length, kind } => {
                    let length = if seen < 3 { length << 8 | usize::from(bytes[0]) } else { length };
                    (
                        Self::FrameHeader {
                            seen: seen + 1,
                            length,
                            kind: if seen == 3 { bytes[0] } else { kind },
                        },
                        1,
                    )
                }
                Self::Headers { left, field } => {
                    (Self::Headers { left: left - 1, field: field.step(&mut bytes[0]) }, 1)
                }
            };
            *self = next;
            bytes = &mut bytes[used..];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, 0, 0, 0, 0, 1], payload].concat()
    }

    #[test]
    fn only_the_authority_changes_however_the_bytes_arrive() {
        let field = |length: &[u8], value: &str| [b"\x40", NAME, length, value.as_bytes(), b"\x01%"].concat();
        let connection = |escape: &str| {
            let short = frame(FRAME_HEADERS, &field(&[7], &format!("tmp{escape}2Fs")));
            let long = frame(FRAME_HEADERS, &field(&[127, 45 | 128, 1], &format!("{escape}2F").repeat(100)));
            [vec![b'%'; PREFACE_BYTES], frame(4, &[]), short, frame(0, &field(&[7], "tmp%2Fs")), long]
                .concat()
        };
        for piece in [1, 2, 7, 1000] {
            let (mut bytes, mut filter) = (connection("%"), AuthorityFilter::START);
            bytes.chunks_mut(piece).for_each(|piece| filter.apply(piece));
            assert_eq!(bytes, connection("-"));
        }
    }
}
