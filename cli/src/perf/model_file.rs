//! Reads a model from JSON as people write it. An error names the field as the file does.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde_json::{Map, Value};

use super::data::Precision;
use super::model::{Model, Table};

/// The model travels to every rank in its greeting, which must stay small.
const MAX_ENTRIES: usize = 500;
const MAX_NAME_CHARS: usize = 100;
const MAX_FILE_BYTES: u64 = 1 << 20;
/// Each is far beyond any published model, and together they keep every product within 64 bits.
const MAX_TABLES: usize = 10_000;
const MAX_WIDTH: usize = 100_000;
const MAX_BATCH: usize = 1 << 26;
const MAX_WEIGHTS: usize = 1 << 40;
const MAX_GPUS_PER_HOST: usize = 128;

/// A field's names: Braid's, and then TorchRec's and other usual ones.
type Names = &'static [&'static str];

const NAME: Names = &["name"];
const BATCH: Names = &["batch", "batch_size", "global_batch_size"];
const DENSE_WEIGHTS: Names = &["dense_weights", "dense_parameters", "dense_params"];
const TABLES: Names = &["tables", "embedding_tables"];
const DTYPE: Names = &["dtype", "precision", "type", "data_type"];
const INDEX_DTYPE: Names = &["index_dtype"];
const GPUS_PER_HOST: Names = &["gpus_per_host", "local_world_size", "gpus_per_node"];
const SHARDING: Names = &["sharding", "sharding_type"];
const ROWS: Names = &["rows", "num_embeddings"];
const DIMENSION: Names = &["dimension", "embedding_dim", "dim"];
const INDICES: Names = &["indices", "pooling_factor", "pooling", "multi_hot_size"];
const COUNT: Names = &["count"];
const FEATURES: Names = &["feature_names"];
/// TorchRec's fields about a table's weights, which stay on their rank.
const NO_TRAFFIC: Names = &["data_type", "dtype", "weight_init_min", "weight_init_max"];

/// The fields of an object that have not been taken yet.
struct Fields(Map<String, Value>);

struct Field {
    name: String,
    value: Value,
}

/// `Embedding-Dim` is `embedding_dim`.
fn plain(word: &str) -> String {
    word.trim().to_lowercase().replace(['-', ' '], "_")
}

impl Fields {
    /// Refuses a field that is not among `known`, since a slip would otherwise mean its default.
    fn new(value: Value, known: &[Names]) -> Result<Self> {
        let Value::Object(mut fields) = value else {
            bail!("expected fields in braces, not {}", brief(&value))
        };
        // JSON has no comments, so people add a field for one.
        fields.retain(|name, value| {
            !value.is_null() && !name.starts_with(['_', '#']) && plain(name) != "comment"
        });
        let names = || known.iter().copied().flatten();
        if let Some(unknown) = fields.keys().find(|name| !names().any(|known| *known == plain(name))) {
            let usual: Vec<_> =
                known.iter().filter(|names| **names != NO_TRAFFIC).map(|names| names[0]).collect();
            bail!("unknown field `{}`; the fields are {}", unknown.escape_debug(), usual.join(", "));
        }
        Ok(Self(fields))
    }

    fn take(&mut self, names: Names) -> Result<Option<Field>> {
        let given: Vec<_> =
            self.0.keys().filter(|name| names.contains(&plain(name).as_str())).cloned().collect();
        ensure!(given.len() < 2, "{} mean the same: give one", given.join(" and "));
        Ok(given
            .first()
            .and_then(|name| self.0.remove_entry(name))
            .map(|(name, value)| Field { name, value }))
    }

    fn require(&mut self, names: Names) -> Result<Field> {
        self.take(names)?.with_context(|| format!("{} (or {}) is missing", names[0], names[1]))
    }

    fn optional<T>(&mut self, names: Names, read: impl FnOnce(Field) -> Result<T>) -> Result<Option<T>> {
        self.take(names)?.map(read).transpose()
    }
}

fn brief(value: &Value) -> String {
    const SHOWN_CHARS: usize = 40;
    value.to_string().chars().take(SHOWN_CHARS).collect()
}

impl Field {
    fn refuse<T>(&self, expected: &str) -> Result<T> {
        bail!("{} must be {expected}, not {}", self.name, brief(&self.value))
    }

    /// A number may be in quotes, and then have Python's underscores.
    fn number(&self) -> Option<f64> {
        self.value.as_f64().or_else(|| self.value.as_str()?.trim().replace('_', "").parse().ok())
    }

    fn whole(self, most: usize) -> Result<usize> {
        match self.number() {
            Some(number) if !(1.0..=most as f64).contains(&number) => self.refuse(&format!("1 to {most}")),
            Some(number) if number.fract() == 0.0 => Ok(number as usize),
            _ => self.refuse("a whole number"),
        }
    }

    fn mean(self) -> Result<f64> {
        let number = self.number().filter(|&number| number > 0.0 && number <= MAX_WIDTH as f64);
        number.map_or_else(|| self.refuse(&format!("a number above 0 and up to {MAX_WIDTH}")), Ok)
    }

    /// `torch.bfloat16` and `ShardingType.ROW_WISE` are their last part.
    fn word(&self) -> String {
        plain(self.value.as_str().and_then(|text| text.rsplit('.').next()).unwrap_or_default())
    }

    fn precision(self) -> Result<Precision> {
        Precision::from_str(&self.word().replace('_', "-"), true)
            .or_else(|_| self.refuse("fp32, autocast, bf16 or fp16"))
    }

    fn index_bytes(self) -> Result<usize> {
        match self.word().as_str() {
            "int32" | "int" => Ok(4),
            "int64" | "long" => Ok(8),
            _ => self.refuse("int32 or int64"),
        }
    }

    fn is_row_wise(&self) -> Result<bool> {
        match self.word().replace('_', "").as_str() {
            "tablewise" | "table" => Ok(false),
            "rowwise" | "row" => Ok(true),
            _ => self.refuse("table_wise or row_wise"),
        }
    }

    fn list(self) -> Result<Vec<Value>> {
        match self.value {
            Value::Array(items) if !items.is_empty() => Ok(items),
            _ => self.refuse("a list in square brackets, with at least one entry"),
        }
    }
}

fn table(mut value: Value, row_wise: bool) -> Result<Table> {
    // In TorchRec, `pooling` is how a bag is reduced. Elsewhere it is how large one is.
    if let Some(fields) = value.as_object_mut() {
        let is_reduction = |value: &Value| {
            ["sum", "mean"].contains(&Field { name: String::new(), value: value.clone() }.word().as_str())
        };
        fields.retain(|name, value| plain(name) != "pooling" || !is_reduction(value));
    }
    let mut fields =
        Fields::new(value, &[NAME, ROWS, DIMENSION, INDICES, COUNT, SHARDING, FEATURES, NO_TRAFFIC])?;
    // Each feature has its own bags and its own pooled row, as a table of its own would.
    let features = fields.optional(FEATURES, Field::list)?.map_or(1, |names| names.len());
    Ok(Table {
        rows: fields.optional(ROWS, |field| field.whole(MAX_WEIGHTS))?.unwrap_or(1),
        dimension: fields.require(DIMENSION)?.whole(MAX_WIDTH)?,
        indices: fields.optional(INDICES, Field::mean)?.unwrap_or(1.0),
        count: features * fields.optional(COUNT, |field| field.whole(MAX_TABLES))?.unwrap_or(1),
        row_wise: fields.optional(SHARDING, |field| field.is_row_wise())?.unwrap_or(row_wise),
        typical_rows: 0,
    })
}

fn parse(text: &str, default_name: &str) -> Result<Model> {
    let known = [NAME, BATCH, DENSE_WEIGHTS, TABLES, DTYPE, INDEX_DTYPE, GPUS_PER_HOST, SHARDING];
    let mut fields = Fields::new(serde_json::from_str(text).context("it is not valid JSON")?, &known)?;
    let row_wise = fields.optional(SHARDING, |field| field.is_row_wise())?.unwrap_or(false);
    let listed = fields.require(TABLES)?.list()?;
    ensure!(
        listed.len() <= MAX_ENTRIES,
        "it lists over {MAX_ENTRIES} tables: use count for those of one shape"
    );
    let mut entries = Vec::new();
    for (index, value) in listed.into_iter().enumerate() {
        let name = value.get("name").map(|name| format!(" ({})", brief(name))).unwrap_or_default();
        entries.push(table(value, row_wise).with_context(|| format!("table {}{name}", index + 1))?);
    }
    let tables: usize = entries.iter().map(|table| table.count).sum();
    ensure!(tables <= MAX_TABLES, "the number of tables must be 1 to {MAX_TABLES}, not {tables}");

    let name = fields.take(NAME)?;
    let name = name.as_ref().and_then(|field| field.value.as_str()).filter(|name| !name.is_empty());
    let tame = |it: char| if it.is_alphanumeric() || "-.".contains(it) { it } else { '_' };
    Ok(Model {
        name: name.unwrap_or(default_name).chars().map(tame).take(MAX_NAME_CHARS).collect(),
        batch: fields.require(BATCH)?.whole(MAX_BATCH)?,
        dense_weights: fields.require(DENSE_WEIGHTS)?.whole(MAX_WEIGHTS)?,
        precision: fields.optional(DTYPE, Field::precision)?.unwrap_or_default(),
        index_bytes: fields.optional(INDEX_DTYPE, Field::index_bytes)?.unwrap_or(4),
        gpus_per_host: fields.optional(GPUS_PER_HOST, |field| field.whole(MAX_GPUS_PER_HOST))?.unwrap_or(1),
        tables: entries,
    })
}

/// The error is text with its causes, since clap would show only the outermost.
pub fn read(path: &str) -> Result<Model, String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than {MAX_FILE_BYTES} bytes");
        let stem = Path::new(path).file_stem().unwrap_or_default().to_string_lossy();
        parse(&encoding_rs::UTF_8.decode(&bytes).0, &stem)
    };
    read().map_err(|error| format!("{error:#}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(model: &str, table: &str) -> Result<Model> {
        parse(&format!(r#"{{{model}, "dense_weights": 2.4e4, "tables": [{{"dim": 8}}, {{{table}}}]}}"#), "m")
    }

    #[test]
    fn every_spelling_gives_the_same_model() {
        let usual = with(
            r#""batch": 256, "dtype": "bf16", "gpus_per_host": 8"#,
            r#""rows": 40000000, "dimension": 128, "indices": 2.5, "count": 2, "sharding": "row_wise""#,
        );
        for (model, table) in [
            (
                r#""batch_size": 256.0, "dtype": "torch.bfloat16", "local_world_size": 8, "_note": "x""#,
                r#""name": "user", "num_embeddings": 4e7, "embedding_dim": 128, "pooling_factor": 2.5,
                   "pooling": "PoolingType.SUM", "feature_names": ["a", "b"], "data_type": "FP16",
                   "sharding_type": "ShardingType.ROW_WISE", "weight_init_max": null"#,
            ),
            (
                r#""Batch": "256", "precision": "BF16", "gpus-per-host": 8, "comment": 1"#,
                r#""rows": "40_000_000", "dim": 128, "pooling": 2.5, "count": 2, "sharding": "row-wise""#,
            ),
        ] {
            assert_eq!(&with(model, table).unwrap(), usual.as_ref().unwrap());
        }
        let table = usual.unwrap().tables[1];
        assert_eq!((table.rows, table.indices, table.count, table.row_wise), (40_000_000, 2.5, 2, true));
    }

    #[test]
    fn an_error_names_the_table_and_the_field_as_the_file_does() {
        let batch = r#""batch": 8"#;
        for (model, table, expected) in [
            (r#""batch_size": 2.5"#, r#""dim": 8"#, "batch_size must be a whole number, not 2.5"),
            (r#""batch": 8, "batch_size": 8"#, r#""dim": 8"#, "batch and batch_size mean the same"),
            (r#""name": "x""#, r#""dim": 8"#, "batch (or batch_size) is missing"),
            (r#""batch": 8, "dtype": "fp8""#, r#""dim": 8"#, "dtype must be fp32, autocast, bf16 or fp16"),
            (batch, r#""name": "ad", "embedding_dim": -1"#, r#"table 2 ("ad"): embedding_dim must be 1 to"#),
            (
                batch,
                r#""dim": 8, "num_embeddings": "many""#,
                "table 2: num_embeddings must be a whole number",
            ),
            (batch, r#""dim": 8, "indices": 0"#, "table 2: indices must be a number above 0"),
            (
                batch,
                r#""dim": 8, "sharding": "column_wise""#,
                "table 2: sharding must be table_wise or row_wise",
            ),
            (
                batch,
                r#""dimensoin": 8"#,
                "table 2: unknown field `dimensoin`; the fields are name, rows, dimension",
            ),
            (batch, r#""dim": 8, "count": 10000"#, "the number of tables must be 1 to 10000, not 10001"),
            (batch, r#""dim": 8,"#, "it is not valid JSON: trailing comma at line 1"),
        ] {
            let error = format!("{:#}", with(model, table).unwrap_err());
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
