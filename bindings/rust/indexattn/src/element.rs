use std::mem::size_of;

use crate::sys;

/// The bits of a bfloat16.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Bf16(pub u16);

/// The bits of an IEEE float16.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct F16(pub u16);

/// The bits of a float8_e4m3fn.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Fp8(pub u8);

impl Bf16 {
    /// Rounds to the nearest bfloat16, and a tie to the even one.
    pub fn from_f32(value: f32) -> Self {
        let bits = value.to_bits();
        if value.is_nan() {
            return Self((bits >> 16) as u16 | 0x40);
        }
        Self(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }

    /// The same number, exactly.
    pub fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }
}

pub trait Sealed {
    const DTYPE: DType;
}

/// What a tensor can hold. Every bit pattern of these types is a value, so masks are `u8`.
pub trait Element: Sealed + Copy + Default + Send + Sync + 'static {}

macro_rules! elements {
    ($($code:ident: $($element:ident as $dtype:ident),+;)+) => {
        /// An [`Element`] type as a value, for tensors that are made from bytes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum DType {$($(
            #[doc = concat!("[`", stringify!($element), "`].")]
            $dtype,
        )+)+}

        impl DType {
            /// The bytes of one element.
            pub const fn size(self) -> usize {
                match self {$($(Self::$dtype => size_of::<$element>(),)+)+}
            }

            pub(crate) fn raw(self) -> sys::DLDataType {
                let code = match self {$($(Self::$dtype)|+ => sys::$code,)+};
                sys::DLDataType { code: code as u8, bits: 8 * self.size() as u8, lanes: 1 }
            }
        }

        $($(
            impl Sealed for $element {
                const DTYPE: DType = DType::$dtype;
            }
            impl Element for $element {}
        )+)+
    };
}

elements! {
    kDLInt: i8 as I8, i16 as I16, i32 as I32, i64 as I64;
    kDLUInt: u8 as U8, u16 as U16, u32 as U32, u64 as U64;
    kDLFloat: F16 as F16, f32 as F32, f64 as F64;
    kDLBfloat: Bf16 as Bf16;
    kDLFloat8_e4m3fn: Fp8 as Fp8;
}
