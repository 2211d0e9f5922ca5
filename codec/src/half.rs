//! One half of a block: the low or the high 16 bits of its words. Each half has a model of its own, so no
//! element size is guessed: bf16 is two halves of floats, and fp32 is one of them above a random one.

use std::convert::identity;
use std::mem;

use crate::DecodeError;
use crate::column::{Column, SAMPLE_VALUES};
use crate::levels::{self, Shape};
use crate::model::{self, Model};
use crate::stream::{Reader, Writer};
use crate::vector::Vector;

/// A mask costs a bit for every value, and saves 11 to 16 for each zero.
pub(crate) const SPARSE_ZEROS: u32 = SAMPLE_VALUES / 10;
/// Among small numbers a zero costs only some 4 bits.
const SPARSE_ZEROS_IF_SMALL: u32 = SAMPLE_VALUES * 35 / 100;

#[derive(Clone, Copy)]
enum Header {
    /// The value follows, as another header.
    Constant,
    /// If `sparse`, a bit for each value follows, and the levels hold only those that are not zero.
    Coded { model: Model, sparse: bool },
}

impl Header {
    const SPARSE: u8 = 0x80;

    fn pack(self) -> u16 {
        let Self::Coded { model, sparse } = self else { return 0 };
        let (kind, parameter) = match model {
            Model::Random => (1, 0),
            Model::Integer => (2, 0),
            Model::Float { centre } => (3, centre),
            Model::ShortMantissa => (4, 0),
            Model::Quotient { divisor } => (5, divisor),
        };
        u16::from_le_bytes([if sparse { kind | Self::SPARSE } else { kind }, parameter])
    }

    fn parse(header: u16) -> Result<Self, DecodeError> {
        let [kind, parameter] = header.to_le_bytes();
        let model = match (kind & !Self::SPARSE, parameter) {
            _ if header == 0 => return Ok(Self::Constant),
            (1, 0) => Model::Random,
            (2, 0) => Model::Integer,
            (3, centre) => Model::Float { centre },
            (4, 0) => Model::ShortMantissa,
            (5, divisor) if divisor % 2 == 1 => Model::Quotient { divisor },
            _ => return Err(DecodeError::Malformed),
        };
        Ok(Self::Coded { model, sparse: kind & Self::SPARSE != 0 })
    }
}

/// Columns for what a half needs beside its own.
pub(crate) struct Spares {
    errors: Column,
    escapes: Column,
}

impl Spares {
    pub(crate) fn new() -> Self {
        Self { errors: Column::new(), escapes: Column::new() }
    }
}

/// Writes a column that is not empty, and leaves anything in it.
#[inline(always)]
pub(crate) fn encode<V: Vector>(
    column: &mut Column,
    spares: &mut Spares,
    writer: &mut Writer<V>,
) -> Option<()> {
    if let Some(value) = column.constant::<V>() {
        writer.put_header(Header::Constant.pack())?;
        return writer.put_header(value);
    }
    let sample = column.sample::<V>();
    let zeros = model::count_zeros(&sample);
    let model = Model::of(&sample, zeros);
    let sparse = match model {
        Model::Integer => false,
        Model::ShortMantissa | Model::Quotient { .. } => zeros >= SPARSE_ZEROS_IF_SMALL,
        Model::Random | Model::Float { .. } => zeros >= SPARSE_ZEROS,
    };
    writer.put_header(Header::Coded { model, sparse }.pack())?;
    if sparse {
        let cheapest = if let Model::Float { centre } = model { u16::from(centre) << 7 } else { 0 };
        drop_zeros(column, cheapest, writer)?;
    }

    let shape = match model {
        Model::Random => return levels::encode_last(column, column.width::<V>(), writer),
        Model::Integer => Shape::LongTailed,
        Model::Float { centre } => {
            column.map(
                #[inline(always)]
                |values: V| model::fold_float(values, centre),
            );
            Shape::Peaked { raw: model::SIGN_AND_MANTISSA_BITS }
        }
        Model::ShortMantissa => {
            column.map(
                #[inline(always)]
                |values: V| values.reverse_bits(),
            );
            Shape::LongTailed
        }
        Model::Quotient { divisor } => {
            let errors = spares.errors.resize(column.rows().len());
            for (row, error_row) in column.rows_mut().iter_mut().zip(errors) {
                let (reversed, error) = model::split_quotient(V::load(row), divisor);
                reversed.store(row);
                error.store(error_row);
            }
            levels::encode(&mut spares.errors, Shape::Peaked { raw: 0 }, writer)?;
            Shape::LongTailed
        }
    };
    levels::encode(column, shape, writer)
}

#[inline(always)]
fn drop_zeros<V: Vector>(column: &mut Column, padding: u16, writer: &mut Writer<V>) -> Option<()> {
    writer.reserve(column.rows().len(), 1)?;
    column.compress(
        padding,
        #[inline(always)]
        |values: V| {
            writer.put(values.min(V::splat(1)), 1);
            (values, !values.equals(V::zero()).mask())
        },
    );
    Some(())
}

/// Reads exactly `rows` rows into `column`.
#[inline(always)]
pub(crate) fn decode<V: Vector>(
    column: &mut Column,
    spares: &mut Spares,
    rows: usize,
    reader: &mut Reader,
) -> Result<(), DecodeError> {
    let Header::Coded { model, sparse } = Header::parse(reader.header::<V>()?)? else {
        let row = V::splat(reader.header::<V>()?).lanes();
        column.resize(rows).fill(row);
        return Ok(());
    };
    let present = if sparse { Some(reader.take(rows, 1)?) } else { None };
    let Spares { errors, escapes } = spares;
    let first = levels::decode::<V>(escapes, column, rows, reader)?;
    let lookahead = &mut reader.lookahead;
    match model {
        Model::Random | Model::Integer => first.unpack::<V>(column, escapes, lookahead, identity)?,
        Model::Float { centre } => {
            first.unpack(
                column,
                escapes,
                lookahead,
                #[inline(always)]
                |values: V| model::unfold_float(values, centre),
            )?;
        }
        Model::ShortMantissa => first.unpack(
            column,
            escapes,
            lookahead,
            #[inline(always)]
            |values: V| values.reverse_bits(),
        )?,
        Model::Quotient { divisor } => {
            first.unpack::<V>(errors, escapes, lookahead, identity)?;
            let second = levels::decode::<V>(escapes, column, rows, reader)?;
            second.unpack::<V>(column, escapes, &mut reader.lookahead, identity)?;
            if errors.rows().len() != column.rows().len() {
                return Err(DecodeError::Malformed);
            }
            let inverse = model::inverse(divisor);
            for (row, errors) in column.rows_mut().iter_mut().zip(errors.rows()) {
                model::join_quotient(V::load(row), V::load(errors), inverse).store(row);
            }
        }
    }

    let Some(mut present) = present else {
        return if column.rows().len() == rows { Ok(()) } else { Err(DecodeError::Malformed) };
    };
    mem::swap(column, escapes);
    column.expand(
        rows,
        escapes,
        #[inline(always)]
        || (V::zero(), present.next::<V>().equals(V::splat(1)).mask()),
        #[inline(always)]
        |_, values| values,
    )
}
