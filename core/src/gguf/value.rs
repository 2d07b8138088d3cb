//! Metadata values, and how each is laid out in a file.

use std::fmt;

use super::Error;
use super::cursor::{Cursor, STRING};

/// The type number of arrays, whose items are of any one other type.
const ARRAY: u32 = 9;

/// Something with a layout in a GGUF file.
pub(super) trait Wire: Sized {
    fn read(cursor: &mut Cursor) -> Result<Self, Error>;
    fn write(&self, out: &mut Vec<u8>);

    /// Fails as `read` would, but allocates nothing.
    fn skip(cursor: &mut Cursor) -> Result<(), Error> {
        Self::read(cursor).map(drop)
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn read(cursor: &mut Cursor) -> Result<Self, Error> {
                let bytes = cursor.take(size_of::<Self>())?;
                Ok(Self::from_le_bytes(std::array::from_fn(|i| bytes[i])))
            }

            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Wire for bool {
    fn read(cursor: &mut Cursor) -> Result<Self, Error> {
        Ok(u8::read(cursor)? != 0)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Wire for String {
    /// Some published vocabularies hold a few tokens that are not UTF-8, so those are tolerated.
    fn read(cursor: &mut Cursor) -> Result<Self, Error> {
        Ok(String::from_utf8_lossy(cursor.text(STRING)?).into_owned())
    }

    fn skip(cursor: &mut Cursor) -> Result<(), Error> {
        cursor.text(STRING).map(drop)
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        out.extend(self.as_bytes());
    }
}

impl<T: Wire> Wire for Vec<T> {
    /// Grows as items are read: a length alone allocates nothing.
    fn read(cursor: &mut Cursor) -> Result<Self, Error> {
        (0..cursor.items()?).map(|_| T::read(cursor)).collect()
    }

    fn skip(cursor: &mut Cursor) -> Result<(), Error> {
        (0..cursor.items()?).try_for_each(|_| T::skip(cursor))
    }

    fn write(&self, out: &mut Vec<u8>) {
        (self.len() as u64).write(out);
        self.iter().for_each(|item| item.write(out));
    }
}

macro_rules! values {
    ($($id:literal $variant:ident $type:ty),*) => {
        /// A metadata value, of the type that the file stores.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $(#[doc = concat!("One `", stringify!($type), "`.")] $variant($type),)*
            /// Values of one type.
            Array(Array),
        }

        /// The items of an array.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Array {
            $(#[doc = concat!("Items of type `", stringify!($type), "`.")] $variant(Vec<$type>),)*
        }

        $(
            impl From<$type> for Value {
                fn from(value: $type) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$type>> for Value {
                fn from(items: Vec<$type>) -> Self {
                    Self::Array(Array::$variant(items))
                }
            }
        )*

        impl Wire for Value {
            fn read(cursor: &mut Cursor) -> Result<Self, Error> {
                match u32::read(cursor)? {
                    $($id => Wire::read(cursor).map(Self::$variant),)*
                    ARRAY => match u32::read(cursor)? {
                        $($id => Wire::read(cursor).map(Array::$variant).map(Self::Array),)*
                        id => Err(bad_type(id)),
                    },
                    id => Err(bad_type(id)),
                }
            }

            fn skip(cursor: &mut Cursor) -> Result<(), Error> {
                match u32::read(cursor)? {
                    $($id => <$type>::skip(cursor),)*
                    ARRAY => match u32::read(cursor)? {
                        $($id => Vec::<$type>::skip(cursor),)*
                        id => Err(bad_type(id)),
                    },
                    id => Err(bad_type(id)),
                }
            }

            fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant(value) => tagged(&[$id], value, out),)*
                    $(Self::Array(Array::$variant(items)) => tagged(&[ARRAY, $id], items, out),)*
                }
            }
        }

        /// One short line: long strings and arrays are abbreviated.
        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(value) => f.write_str(&abbreviate(value)),)*
                    $(Self::Array(Array::$variant(items)) => list(items, f),)*
                }
            }
        }
    };
}

values!(
    0 U8 u8, 1 I8 i8, 2 U16 u16, 3 I16 i16, 4 U32 u32, 5 I32 i32, 6 F32 f32, 7 Bool bool,
    8 String String, 10 U64 u64, 11 I64 i64, 12 F64 f64
);

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

/// Sizes are stored as `u32` where they fit, which is what other readers expect of them.
impl From<usize> for Value {
    fn from(size: usize) -> Self {
        u32::try_from(size).map_or(Self::U64(size as u64), Self::U32)
    }
}

fn bad_type(id: u32) -> Error {
    Error::Damaged(match id {
        ARRAY => "an array in its metadata holds arrays".into(),
        _ => format!("a metadata value has type {id}"),
    })
}

fn tagged(types: &[u32], value: &impl Wire, out: &mut Vec<u8>) {
    types.iter().for_each(|id| id.write(out));
    value.write(out);
}

fn abbreviate(value: &impl fmt::Debug) -> String {
    const SHOWN_CHARACTERS: usize = 72;
    let text = format!("{value:?}");
    match text.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

fn list(items: &[impl fmt::Debug], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    const SHOWN: usize = 4;
    let head = Vec::from_iter(items.iter().take(SHOWN).map(abbreviate)).join(", ");
    match items.len() {
        ..=SHOWN => write!(f, "[{head}]"),
        count => write!(f, "[{head}, ...] ({count} items)"),
    }
}
