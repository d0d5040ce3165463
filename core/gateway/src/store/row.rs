//! Typed rows, and the column types that Postgres has no equivalent for.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use sqlx::{
    Decode, Postgres, Type,
    error::BoxDynError,
    postgres::{PgTypeInfo, PgValueRef},
};

use crate::base::json;

/// Defines a struct that `sqlx::query_as` fills from the columns that have its fields' names.
///
/// sqlx has a derive for this, but using it would compile the whole driver a second time, for the macro.
macro_rules! row {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty,)+
        }
    ) => {
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type,)+
        }

        impl sqlx::FromRow<'_, sqlx::postgres::PgRow> for $name {
            fn from_row(row: &sqlx::postgres::PgRow) -> sqlx::Result<Self> {
                Ok(Self { $($field: sqlx::Row::try_get(row, stringify!($field))?,)+ })
            }
        }
    };
}
pub(crate) use row;

/// One value of each row, to bind as an array that a statement takes apart with `unnest`.
pub(crate) fn column<'a, R, T>(rows: &'a [R], value: impl Fn(&'a R) -> T) -> Vec<T> {
    rows.iter().map(value).collect()
}

/// A `text` column that holds JSON. It is not `jsonb`, which refuses `\u0000` and reorders keys.
pub(crate) struct JsonText<T>(pub(crate) T);

impl<T> Type<Postgres> for JsonText<T> {
    fn type_info() -> PgTypeInfo {
        <str as Type<Postgres>>::type_info()
    }
}

impl<T: DeserializeOwned> Decode<'_, Postgres> for JsonText<T> {
    fn decode(value: PgValueRef<'_>) -> Result<Self, BoxDynError> {
        let text = <&str as Decode<Postgres>>::decode(value)?;
        Ok(Self(json::from_stored(text.as_bytes(), "JSON")?))
    }
}

/// A `text` column in which the empty string means "none", as it does in every `end_user` column.
pub(crate) struct EmptyAsNone(pub(crate) Option<Arc<str>>);

impl EmptyAsNone {
    pub(crate) fn into_string(self) -> Option<String> {
        self.0.as_deref().map(str::to_owned)
    }
}

impl Type<Postgres> for EmptyAsNone {
    fn type_info() -> PgTypeInfo {
        <str as Type<Postgres>>::type_info()
    }
}

impl Decode<'_, Postgres> for EmptyAsNone {
    fn decode(value: PgValueRef<'_>) -> Result<Self, BoxDynError> {
        let text = <&str as Decode<Postgres>>::decode(value)?;
        Ok(Self((!text.is_empty()).then(|| text.into())))
    }
}
