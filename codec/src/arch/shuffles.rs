//! Byte shuffles that compress and expand eight lanes, for each mask of eight bits.

/// Aligned, so that no shuffle spans two cache lines.
#[repr(align(16))]
pub(super) struct Shuffles([[u8; 16]; 256]);

pub(super) static COMPRESS: Shuffles = Shuffles::new(false);
pub(super) static EXPAND: Shuffles = Shuffles::new(true);

/// An index for which both `pshufb` and `tbl` give zero.
const NOTHING: u8 = 0x80;

impl Shuffles {
    const fn new(expand: bool) -> Self {
        let mut table = [[NOTHING; 16]; 256];
        let mut mask = 0;
        while mask < table.len() {
            let (mut lane, mut packed) = (0, 0);
            while lane < 8 {
                if mask >> lane & 1 == 1 {
                    let (from, to) = if expand { (packed, lane) } else { (lane, packed) };
                    table[mask][2 * to] = 2 * from as u8;
                    table[mask][2 * to + 1] = 2 * from as u8 + 1;
                    packed += 1;
                }
                lane += 1;
            }
            mask += 1;
        }
        Self(table)
    }

    #[inline(always)]
    pub(super) fn of(&self, mask: u8) -> &[u8; 16] {
        &self.0[usize::from(mask)]
    }
}
