//! Collects the named schemas of the OpenAPI document.

use std::collections::BTreeMap;

use utoipa::{
    PartialSchema, ToSchema,
    openapi::{
        ArrayBuilder, ObjectBuilder, Ref, RefOr, Schema, Type,
        schema::{AllOfBuilder, AnyOfBuilder, SchemaType},
    },
};

use crate::encoding::damage::ERROR_FIELD;
use crate::encoding::table::{Accessor, JsonLayout, RowKey, Table};

#[derive(Default)]
pub(crate) struct SchemaRegistry {
    schemas: BTreeMap<String, RefOr<Schema>>,
}

impl SchemaRegistry {
    /// Registers the schema of `T` and those of its fields. Returns a reference to the schema of `T`.
    pub fn register<T: ToSchema>(&mut self) -> RefOr<Schema> {
        let mut field_schemas = Vec::new();
        T::schemas(&mut field_schemas);
        self.schemas.extend(field_schemas);
        self.insert_schema(T::name().into_owned(), T::schema())
    }

    /// Registers the schemas of `table`. Returns the schema of each JSON body that its encoder can produce
    /// with one of `row_keys`.
    pub fn register_table<Row>(&mut self, table: &Table<Row>, row_keys: &[RowKey]) -> Vec<RefOr<Schema>> {
        let cell_schemas = || table.columns.iter().map(|(name, accessor)| (*name, describe_cell(accessor)));
        let mut variants = Vec::new();
        if table.layout == JsonLayout::Columns {
            let columns = result_object_of(cell_schemas().map(|(name, cell)| (name, array_of(cell))));
            let columns = self.insert_schema(format!("{}Columns", table.name), columns);
            variants.extend(row_keys.iter().map(|row_key| match row_key {
                RowKey::None => columns.clone(),
                row_key => array_of(self.add_key_fields(*row_key, &columns)),
            }));
        }
        let row = self.insert_schema(format!("{}Row", table.name), result_object_of(cell_schemas()));
        variants.extend(row_keys.iter().map(|row_key| array_of(self.add_key_fields(*row_key, &row))));
        variants
    }

    pub fn into_schemas(self) -> BTreeMap<String, RefOr<Schema>> {
        self.schemas
    }

    fn add_key_fields(&mut self, row_key: RowKey, schema: &RefOr<Schema>) -> RefOr<Schema> {
        let series = ("series", String::schema());
        let unit = ("unit", String::schema());
        // The group is null for series that lack the label.
        let group = ("group", nullable_of(Type::String));
        let (name, key_schema) = match row_key {
            RowKey::None => return schema.clone(),
            RowKey::Series => ("SeriesKey", object_of([series, unit])),
            RowKey::SeriesInGroup => ("SeriesInGroupKey", object_of([series, unit, group])),
            RowKey::Group => ("GroupKey", object_of([group, unit, ("members", i64::schema())])),
        };
        AllOfBuilder::new().item(self.insert_schema(name.to_owned(), key_schema)).item(schema.clone()).into()
    }

    fn insert_schema(&mut self, name: String, schema: RefOr<Schema>) -> RefOr<Schema> {
        let reference = Ref::from_schema_name(&name).into();
        self.schemas.insert(name, schema);
        reference
    }
}

pub(crate) fn array_of(item: RefOr<Schema>) -> RefOr<Schema> {
    ArrayBuilder::new().items(item).into()
}

pub(crate) fn any_of(mut variants: Vec<RefOr<Schema>>) -> RefOr<Schema> {
    if variants.len() == 1 {
        return variants.remove(0);
    }
    variants.into_iter().fold(AnyOfBuilder::new(), AnyOfBuilder::item).into()
}

/// All properties are required.
fn build_object(properties: impl IntoIterator<Item = (&'static str, RefOr<Schema>)>) -> ObjectBuilder {
    let add_property = |object: ObjectBuilder, (name, schema)| object.property(name, schema).required(name);
    properties.into_iter().fold(ObjectBuilder::new(), add_property)
}

fn object_of(properties: impl IntoIterator<Item = (&'static str, RefOr<Schema>)>) -> RefOr<Schema> {
    build_object(properties).into()
}

/// Adds the optional field that names damage.
fn result_object_of(properties: impl IntoIterator<Item = (&'static str, RefOr<Schema>)>) -> RefOr<Schema> {
    build_object(properties).property(ERROR_FIELD, String::schema()).into()
}

fn nullable_of(value_type: Type) -> RefOr<Schema> {
    ObjectBuilder::new().schema_type(SchemaType::from_iter([value_type, Type::Null])).into()
}

fn describe_cell<Row>(accessor: &Accessor<Row>) -> RefOr<Schema> {
    match accessor {
        Accessor::Integer(_) | Accessor::Time(_) => i64::schema(),
        Accessor::NullableInteger(_) | Accessor::NullableTime(_) => nullable_of(Type::Integer),
        Accessor::Number(_) => f64::schema(),
        Accessor::NullableNumber(_) => nullable_of(Type::Number),
        Accessor::Text(_) => String::schema(),
        Accessor::Enum(values, _) => {
            ObjectBuilder::new().schema_type(Type::String).enum_values(Some(values.iter().copied())).into()
        }
        Accessor::Boolean(_) => bool::schema(),
        Accessor::Labels(_) => BTreeMap::<String, String>::schema(),
    }
}
