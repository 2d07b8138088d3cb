//! The table, expanded into its entries and their Rust functions.

use whipcrack_core::expr::Prim;
use whipcrack_core::graph::{Operand, Pairing, Value};

use super::math::{self, Terms};
use super::{
    Argument, Checked, Example, Kind, Operator, Parameter, axes, encoders, experts, indexing,
    layers, recurrent,
};
use crate::Error;
use crate::tensor::{DataType, Scope, Tensor};

/// For each kind of parameter: its type in a function, the argument that it becomes, and what the
/// operator's definition sees of that.
macro_rules! kind {
    (type Tensor) => { impl Into<Tensor> };
    (type Optional) => { Option<&Tensor> };
    (type Tensors) => { &[Tensor] };
    (type Int) => { i64 };
    (type Ints) => { &[i64] };
    (type Float) => { f32 };
    (type Flag) => { bool };
    (type Type) => { DataType };

    (pack Tensor $x:ident) => { Argument::Tensors(vec![$x.into()]) };
    (pack Optional $x:ident) => { Argument::Tensors(Vec::from_iter($x.cloned())) };
    (pack Tensors $x:ident) => { Argument::Tensors($x.to_vec()) };
    (pack Ints $x:ident) => { Argument::Ints($x.to_vec()) };
    (pack $kind:ident $x:ident) => { Argument::$kind($x) };

    (unpack Tensor $scope:ident $x:ident) => { values($scope, $x)[0] };
    (unpack Optional $scope:ident $x:ident) => { values($scope, $x).pop() };
    (unpack Tensors $scope:ident $x:ident) => { values($scope, $x) };
    (unpack Ints $scope:ident $x:ident) => { kind!(inner Ints $x) };
    (unpack $kind:ident $scope:ident $x:ident) => { *kind!(inner $kind $x) };
    (inner $kind:ident $x:ident) => {
        if let Argument::$kind(inner) = $x { inner } else { unreachable!("the table packed it") }
    };
}

fn values<'g>(scope: &Scope<'g>, argument: &Argument) -> Vec<Value<'g>> {
    kind!(inner Tensors argument).iter().map(|tensor| scope.value(tensor)).collect()
}

macro_rules! first {
    ($first:expr $(, $rest:expr)?) => {
        $first
    };
}

macro_rules! expand {
    ($scope:ident; $($group:literal { $(
        $(#[doc = $about:literal])+
        $name:ident $(as $spelling:literal)? ($($x:ident: $kind:ident $(= $default:expr)?),+)
        $definition:block
        $(($($arguments:tt)*) => $result:expr;)+
    )+ })+) => {
        /// The place of each operator in the table.
        #[expect(non_camel_case_types)]
        enum Place { $($($name,)+)+ }

        /// Every operator.
        pub static OPERATORS: &[Operator] = &[$($(Operator {
            name: first!($($spelling,)? stringify!($name)),
            group: $group,
            about: concat!($($about, "\n"),+),
            parameters: &[$(Parameter {
                name: stringify!($x),
                kind: Kind::$kind,
                default: first!($(Some(stringify!($default)),)? None),
            }),+],
            examples: &[$(Example {
                arguments: stringify!([$($arguments)*]),
                result: stringify!($result),
            }),+],
            define: {
                fn define<'g>($scope: &Scope<'g>, arguments: &[Argument]) -> Checked<Value<'g>> {
                    let [$($x),+] = arguments else { unreachable!("the table packed them") };
                    $(let $x = kind!(unpack $kind $scope $x);)+
                    let result = $definition;
                    Ok(result)
                }
                define
            },
        },)+)+];

        $($(
            $(#[doc = $about])+
            pub fn $name($($x: kind!(type $kind)),+) -> Result<Tensor, Error> {
                OPERATORS[Place::$name as usize].call(vec![$(kind!(pack $kind $x)),+])
            }
        )+)+
    };
}

crate::tensor_operators!(expand);
