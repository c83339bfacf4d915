//! A configuration value that is `true`, `false` or a table of settings.

use std::{fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{MapAccess, Visitor, value::MapAccessDeserializer},
};

/// `false` is `None`, and `true` is the default settings.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct BoolOrTable<T>(pub Option<T>);

impl<T: Default> From<bool> for BoolOrTable<T> {
    fn from(is_enabled: bool) -> Self {
        BoolOrTable(is_enabled.then(T::default))
    }
}

impl<T: Serialize> Serialize for BoolOrTable<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(settings) => settings.serialize(serializer),
            None => serializer.serialize_bool(false),
        }
    }
}

// An untagged enum would replace the error for an invalid key of the table with a generic one.
impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for BoolOrTable<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BoolOrTableVisitor(PhantomData))
    }
}

struct BoolOrTableVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + Default> Visitor<'de> for BoolOrTableVisitor<T> {
    type Value = BoolOrTable<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("true, false, or a table of settings")
    }

    fn visit_bool<E>(self, is_enabled: bool) -> Result<Self::Value, E> {
        Ok(is_enabled.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(map)).map(|settings| BoolOrTable(Some(settings)))
    }
}
