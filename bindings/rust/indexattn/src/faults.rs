use std::fmt;

use crate::error::copy_text;
use crate::sys;

/// What was out of range in a tensor's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum FaultKind {
    /// A length or start runs past its tensor.
    Length = sys::IXA_FAULT_KIND_LENGTH,
    /// A request id is past its table's rows.
    Request = sys::IXA_FAULT_KIND_REQUEST,
    /// A position or index is past the table that it looks up.
    Position = sys::IXA_FAULT_KIND_POSITION,
    /// A page is past its cache.
    Page = sys::IXA_FAULT_KIND_PAGE,
    /// A slot is past its cache.
    Slot = sys::IXA_FAULT_KIND_SLOT,
    /// A result does not fit `i32`.
    Overflow = sys::IXA_FAULT_KIND_OVERFLOW,
    /// `extend_lens` disagrees with the outputs' rows or a tree mask.
    Rows = sys::IXA_FAULT_KIND_ROWS,
}

/// The faults that some calls met: every kind, and the operator and row of one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Faults([i64; 2]);

impl Faults {
    const ROW_BITS: u32 = 48;
    const OPERATOR_SHIFT: u32 = 56;

    /// Reads a host copy of the record of a [`RawLaunch`](crate::RawLaunch). `None` if it is clean.
    pub fn from_record(record: [i64; 2]) -> Option<Self> {
        (record != [0, 0]).then_some(Self(record))
    }

    /// Whether any fault was of this kind.
    pub fn contains(self, kind: FaultKind) -> bool {
        self.0[0] >> kind as u32 & 1 == 1
    }

    /// The operator that met the one fault, as a `sys::IXA_OPERATOR_*` constant.
    pub fn operator(self) -> u32 {
        (self.0[1] as u64 >> Self::OPERATOR_SHIFT) as u32
    }

    /// The row, token or request of the one fault. Each operator's description says which.
    pub fn row(self) -> usize {
        (self.0[1] & ((1 << Self::ROW_BITS) - 1)) as usize
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: any two words can be described, and the text is copied at once.
        formatter.write_str(&unsafe { copy_text(sys::ixa_faults_describe(self.0.as_ptr())) })
    }
}
