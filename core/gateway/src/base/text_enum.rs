//! Macros for types that Postgres stores as `text`.

/// Lets a type be bound to and read from a `text` column. The type needs an `as_str` method, and `$parse` turns the
/// column's text into a `Result` of it.
macro_rules! postgres_text {
    ($name:ident, $parse:expr) => {
        impl sqlx::Type<sqlx::Postgres> for $name {
            fn type_info() -> sqlx::postgres::PgTypeInfo {
                <str as sqlx::Type<sqlx::Postgres>>::type_info()
            }

            fn compatible(column: &sqlx::postgres::PgTypeInfo) -> bool {
                <str as sqlx::Type<sqlx::Postgres>>::compatible(column)
            }
        }

        impl sqlx::postgres::PgHasArrayType for $name {
            fn array_type_info() -> sqlx::postgres::PgTypeInfo {
                <&str as sqlx::postgres::PgHasArrayType>::array_type_info()
            }
        }

        impl sqlx::Encode<'_, sqlx::Postgres> for $name {
            fn encode_by_ref(
                &self,
                buffer: &mut sqlx::postgres::PgArgumentBuffer,
            ) -> std::result::Result<sqlx::encode::IsNull, sqlx::error::BoxDynError> {
                <&str as sqlx::Encode<sqlx::Postgres>>::encode(self.as_str(), buffer)
            }
        }

        impl sqlx::Decode<'_, sqlx::Postgres> for $name {
            fn decode(value: sqlx::postgres::PgValueRef<'_>) -> std::result::Result<Self, sqlx::error::BoxDynError> {
                let parse: fn(&str) -> std::result::Result<Self, sqlx::error::BoxDynError> = $parse;
                parse(<&str as sqlx::Decode<sqlx::Postgres>>::decode(value)?)
            }
        }
    };
}
pub(crate) use postgres_text;

/// Defines an enum whose variants have one name each, which JSON, Postgres and `Display` all use.
///
/// The enum gets `ALL` and `as_str`, and derives `Clone`, `Copy`, `Debug`, `Eq`, `Hash` and serde's traits.
///
/// The names are matched as `tt`. `ToSchema` would ignore a `literal` in `serde(rename)`, and show the variant's name.
macro_rules! text_enum {
    (
        $(#[$attribute:meta])*
        $visibility:vis enum $name:ident {
            $($(#[$variant_attribute:meta])* $variant:ident = $text:tt,)+
        }
    ) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        $(#[$attribute])*
        $visibility enum $name {
            $($(#[$variant_attribute])* #[serde(rename = $text)] $variant,)+
        }

        impl $name {
            /// Every variant, in the order of the definition.
            $visibility const ALL: &[Self] = &[$(Self::$variant),+];

            /// The variant's name in JSON and in Postgres.
            $visibility fn as_str(&self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.as_str())
            }
        }

        $crate::base::postgres_text!($name, |text| {
            let found = Self::ALL.iter().find(|variant| variant.as_str() == text);
            found.copied().ok_or_else(|| format!("`{text}` is not a {}", stringify!($name)).into())
        });
    };
}
pub(crate) use text_enum;
