//! The macros that gather the entries of every area into the one enum `Code`.
//!
//! Rust wants all of an enum's variants in one place. So each area's file keeps its entries in a
//! macro of its own, and `catalogue!` asks one area after another to hand them over.

/// Holds the entries of one area, as a macro with the area's name.
macro_rules! area {
    ($name:ident: $($entries:tt)*) => {
        macro_rules! $name {
            ($areas_left:tt $gathered:tt) => {
                catalogue! { @gather $areas_left $gathered { $($entries)* } }
            };
        }
    };
}

/// Declares `Code`, with a variant for each entry of the named areas.
macro_rules! catalogue {
    ($($area:ident),* $(,)?) => {
        catalogue! { @gather [$($area)*] {} {} }
    };
    (@gather [$next:ident $($left:ident)*] { $($gathered:tt)* } { $($more:tt)* }) => {
        $next! { [$($left)*] { $($gathered)* $($more)* } }
    };
    (@gather [] { $($gathered:tt)* } { $($more:tt)* }) => {
        catalogue! { @declare $($gathered)* $($more)* }
    };
    (@declare $($(#[doc = $meaning:literal])+ $variant:ident = $entry:expr;)*) => {
        /// A finding code that this version knows. A code never gets a second meaning.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Code {
            $($(#[doc = $meaning])+ $variant,)*
        }

        impl Code {
            /// Every code, area by area.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            fn entry(self) -> &'static Entry {
                match self {
                    $(Self::$variant => &const { $entry },)*
                }
            }

            /// What the code means, in a sentence or two for the user.
            pub fn meaning(self) -> &'static str {
                let doc_comment = match self {
                    $(Self::$variant => concat!($($meaning),+),)*
                };
                doc_comment.trim_start()
            }
        }
    };
}
