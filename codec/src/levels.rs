//! The entropy coder: a column of mostly small numbers, in levels of fixed-width fields.
//!
//! A level's field holds a value's low `raw` bits, and the rest of it in `capped` bits. A value whose rest
//! is all ones or more *escapes*: the excess goes on to the next level, where such values lie side by side.
//! The last level caps nothing. This approaches a Golomb code without a loop over values.

use std::convert::identity;
use std::mem;

use crate::DecodeError;
use crate::column::{Column, SAMPLE_VALUES, Sample};
use crate::lookahead::Lookahead;
use crate::stream::{Fields, Reader, Writer};
use crate::vector::{LANE_BITS, Vector, low_bits};

/// A fifth level would see about one value in a hundred.
const MAX_LEVELS: usize = 4;
/// What a header has room for.
const MAX_CAPPED: u32 = 7;
/// About what a value costs in all later levels, unless it has fewer bits left.
const ESCAPE_BITS: u32 = 4;
/// One more bit for every value pays while more than these shares escape.
const PEAKED_ESCAPES: u32 = SAMPLE_VALUES * 36 / 100;
const LONG_TAILED_ESCAPES: u32 = SAMPLE_VALUES * 40 / 100;

/// How a column's values are distributed, which decides the levels that the encoder tries.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    /// Above `raw` random bits, each value is rarer than the last by some factor, as exponents are.
    Peaked { raw: u32 },
    /// Each *length* is rarer than the last by some factor, as with counts and short mantissas.
    LongTailed,
}

#[derive(Clone, Copy, Default)]
struct Level {
    raw: u32,
    capped: u32,
}

impl Level {
    fn width(self) -> u32 {
        self.raw + self.capped
    }

    /// The least value that escapes.
    fn cap(self) -> u16 {
        low_bits(self.capped) << self.raw
    }

    fn header(self, rows: usize) -> u16 {
        (rows as u16) << 8 | (self.capped << 5 | self.raw) as u16
    }

    fn parse(header: u16) -> (Self, usize) {
        let level = Self { raw: u32::from(header & 31), capped: u32::from(header >> 5 & 7) };
        (level, usize::from(header >> 8))
    }

    #[inline(always)]
    fn escapes<V: Vector>(self, sample: &Sample<V>) -> u32 {
        sample.count(
            #[inline(always)]
            |values| values.at_least(V::splat(self.cap())),
        )
    }
}

impl Shape {
    /// The level of this shape whose field has `width` bits.
    fn level(self, width: u32) -> Level {
        let raw = match self {
            Self::Peaked { raw } => raw.max(width.saturating_sub(MAX_CAPPED)),
            Self::LongTailed => width - 1,
        };
        Level { raw, capped: width - raw }
    }

    /// The narrowest level from which few values escape, if it beats `full` bits for every value.
    #[inline(always)]
    fn choose<V: Vector>(self, column: &Column, full: u32) -> Option<Level> {
        let (mut narrowest, most_escapes) = match self {
            Self::Peaked { raw } => (raw + 1, PEAKED_ESCAPES),
            Self::LongTailed => (1, LONG_TAILED_ESCAPES),
        };
        if narrowest >= full {
            return None;
        }
        let sample = column.sample::<V>();
        let (mut widest, mut best) = (full, None);
        while narrowest < widest {
            let level = self.level(narrowest.midpoint(widest));
            let escapes = level.escapes(&sample);
            if escapes <= most_escapes {
                (widest, best) = (level.width(), Some((level, escapes)));
            } else {
                narrowest = level.width() + 1;
            }
        }
        let (level, escapes) = best?;
        let rows = column.rows().len() as u32;
        let escaped_rows = (rows * escapes).div_ceil(SAMPLE_VALUES).max(1);
        let bits = rows * level.width() + 1 + escaped_rows * ESCAPE_BITS.min(full - level.raw);
        (bits < rows * full).then_some(level)
    }

    fn of_escapes(self) -> Self {
        match self {
            Self::Peaked { .. } => Self::Peaked { raw: 0 },
            Self::LongTailed => self,
        }
    }
}

/// Writes the column, and leaves anything in it.
#[inline(always)]
pub(crate) fn encode<V: Vector>(column: &mut Column, mut shape: Shape, writer: &mut Writer<V>) -> Option<()> {
    let mut full = column.width::<V>();
    for _ in 1..MAX_LEVELS {
        let Some(level) = shape.choose::<V>(column, full) else { break };
        writer.put_header(level.header(column.rows().len()))?;
        writer.reserve(column.rows().len(), level.width())?;
        let (cap, raw_bits) = (V::splat(level.cap()), V::splat(low_bits(level.raw)));
        column.compress(
            0,
            #[inline(always)]
            |values: V| {
                writer.put(values.min(cap | values & raw_bits), level.width());
                (values.sub(cap).shr(level.raw), values.at_least(cap).mask())
            },
        );
        (shape, full) = (shape.of_escapes(), column.width::<V>());
    }
    encode_last(column, full, writer)
}

/// Writes a column of values of at most `width` bits as they are.
#[inline(always)]
pub(crate) fn encode_last<V: Vector>(column: &Column, width: u32, writer: &mut Writer<V>) -> Option<()> {
    let level = Level { raw: width.max(1), capped: 0 };
    writer.put_header(level.header(column.rows().len()))?;
    writer.reserve(column.rows().len(), level.raw)?;
    for row in column.rows() {
        writer.put(V::load(row), level.raw);
    }
    Some(())
}

/// A level of a chunk that is being decoded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stored<'a> {
    level: Level,
    rows: usize,
    fields: Fields<'a>,
}

impl Stored<'_> {
    /// Fills `column` with the level's values, passed through `map`, which costs less here than in a loop of
    /// its own. `escapes` holds the values of the next level.
    #[inline(always)]
    pub(crate) fn unpack<V: Vector>(
        self,
        column: &mut Column,
        escapes: &Column,
        lookahead: &mut Lookahead,
        map: impl Fn(V) -> V,
    ) -> Result<(), DecodeError> {
        let Self { level, rows, mut fields } = self;
        if level.capped == 0 {
            for row in column.resize(rows) {
                lookahead.step::<V>();
                map(fields.next()).store(row);
            }
            return Ok(());
        }
        let cap = V::splat(level.cap());
        column.expand(
            rows,
            escapes,
            #[inline(always)]
            || {
                lookahead.step::<V>();
                let values = fields.next::<V>();
                (values, values.at_least(cap).mask())
            },
            #[inline(always)]
            |values, excess| map(values.add(excess.shl(level.raw))),
        )
    }
}

/// Reads a column of at most `most_rows` rows. It returns the first level, leaves that level's escapes in
/// `escapes`, and leaves anything in `spare`.
#[inline(always)]
pub(crate) fn decode<'a, V: Vector>(
    escapes: &mut Column,
    spare: &mut Column,
    mut most_rows: usize,
    reader: &mut Reader<'a>,
) -> Result<Stored<'a>, DecodeError> {
    let mut levels = [Stored::default(); MAX_LEVELS];
    let mut last = 0;
    loop {
        let (level, rows) = Level::parse(reader.header::<V>()?);
        if last == MAX_LEVELS || rows > most_rows || !(1..=LANE_BITS).contains(&level.width()) {
            return Err(DecodeError::Malformed);
        }
        levels[last] = Stored { level, rows, fields: reader.take(rows, level.width())? };
        if level.capped == 0 {
            break;
        }
        (last, most_rows) = (last + 1, rows);
    }
    for stored in levels[1..=last].iter().rev() {
        stored.unpack::<V>(spare, escapes, &mut reader.lookahead, identity)?;
        mem::swap(escapes, spare);
    }
    Ok(levels[0])
}
