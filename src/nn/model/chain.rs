//! Reading a model's list of layers, and the lists inside its residuals.

use std::collections::HashMap;

use super::layer::{LayerKind, LayerSpec, title};
use super::readers::{self, Reader, TYPES};
use super::table::{Table, Value};
use crate::Result;
use crate::ops::MAX_ELEMENTS;
use crate::tensor::Shape;

/// What a file with no layers should add.
pub(super) const EXAMPLE: &str = "a [[layer]] table for each layer, with keys such as \
                                  type = \"linear\" and out_features = 10";

/// The most residuals that may lie one inside another. Whatever walks a model recurses as deep.
const MAX_DEPTH: usize = 16;
/// The bytes of a residual's name, which each unnamed layer inside it repeats.
const MAX_PREFIX: usize = 256;

/// What has been read so far, at any depth.
#[derive(Default)]
struct Chains {
    /// Each name that is taken, and where in the file its layer starts.
    owners: HashMap<String, usize>,
    parameters: u64,
    depth: usize,
}

/// Reads the model's layers, each of which takes the result of the one before.
pub(super) fn parse(list: &Value, input: Shape) -> Result<Vec<LayerSpec>> {
    let layers = Chains::default().chain(list, "", input)?;
    match layers.is_empty() {
        true => Err(list.error(format!("the model has no layers; add {EXAMPLE}"))),
        false => Ok(layers),
    }
}

impl Chains {
    /// Unnamed layers are named by their positions, after `prefix`.
    fn chain(&mut self, list: &Value, prefix: &str, mut input: Shape) -> Result<Vec<LayerSpec>> {
        let expected = match self.depth {
            0 => "a list of tables, each headed [[layer]]",
            _ => "a list of layers, such as [{ type = \"relu\" }]",
        };
        let mut layers = Vec::new();
        for (position, item) in list.items(expected)?.enumerate() {
            let layer = self.layer(&item, format!("{prefix}{position}"), input)?;
            input = layer.output;
            layers.push(layer);
        }
        Ok(layers)
    }

    fn layer(&mut self, item: &Value, position: String, input: Shape) -> Result<LayerSpec> {
        let table = item.table()?.called(title(&position));
        let given_name = table.optional("name", parse_name)?;
        let name = given_name.map_or(position, String::from);
        let table = table.called(title(&name));
        let (kind, output) = match reader(&table)?.read {
            Some(read) => read(&table, input)?,
            None => self.residual(&table, &name, input)?,
        };
        let layer = LayerSpec { name, input, output, kind };

        // An unnamed activation claims no name, so a model can keep the numbers of an
        // `nn.Sequential` from which, say, dropout was left out.
        if (given_name.is_some() || layer.parameters() > 0)
            && let Some(owner) = self.owners.insert(layer.name.clone(), item.offset())
        {
            return Err(table.error(format!(
                "name is already taken by the layer on line {}; give each layer its own",
                item.line_at(owner)
            )));
        }
        self.parameters += layer.parameters();
        if self.parameters > MAX_ELEMENTS as u64 {
            return Err(table.error("the model is past the limit of 2^48 parameters; shrink it"));
        }
        Ok(layer)
    }

    fn residual(&mut self, table: &Table, name: &str, input: Shape) -> Result<(LayerKind, Shape)> {
        if self.depth == MAX_DEPTH {
            return Err(table.error(format!(
                "residuals lie one inside another past the limit of {MAX_DEPTH}; nest fewer"
            )));
        }
        if name.len() > MAX_PREFIX {
            return Err(table.error(format!(
                "name is past the limit of {MAX_PREFIX} bytes for a residual; shorten it"
            )));
        }
        let example = "its layers, such as body = [{ type = \"relu\" }]";
        self.depth += 1;
        let body = self.chain(&table.require("body", example)?, &format!("{name}.body."), input)?;
        let shortcut =
            table.optional("shortcut", |it| self.chain(it, &format!("{name}.shortcut."), input))?;
        let shortcut = shortcut.unwrap_or_default();
        self.depth -= 1;

        let Some(&LayerSpec { output, .. }) = body.last() else {
            return Err(table.error(format!("body is empty; add {example}")));
        };
        let fault = match shortcut.last() {
            None if output != input => format!(
                "body gives {output}, which cannot be added to its input of {input}; add a \
                 shortcut that gives {output} too"
            ),
            Some(last) if output != last.output => format!(
                "shortcut gives {}, which cannot be added to the body's {output}; give them the \
                 same shape",
                last.output
            ),
            _ => return Ok((LayerKind::Residual { body, shortcut }, output)),
        };
        Err(table.error(fault))
    }
}

fn parse_name<'a>(value: &Value<'a>) -> Result<&'a str> {
    let name = value.text()?;
    if name.trim().is_empty() {
        Err(value.error("name is empty; remove it to name the layer by its position"))
    } else if name.contains(char::REPLACEMENT_CHARACTER) {
        Err(value.error("name is not valid UTF-8; save the file as UTF-8"))
    } else if name.contains(char::is_control)
        || name.split('.').any(|part| part.is_empty() || part != part.trim())
    {
        Err(value.mismatch("words joined by dots, such as \"features.0\""))
    } else {
        Ok(name)
    }
}

/// The reader of a table's type, if the table has none but that type's keys.
fn reader(table: &Table) -> Result<Reader> {
    let allow =
        |keys: &[&str]| table.allow_only(&[&["type", "name"], keys].concat(), readers::explain);
    if table.get("type").is_none() {
        // It may be there, misspelt.
        let mut keys: Vec<&str> = TYPES.iter().flat_map(|(_, of)| of.keys).copied().collect();
        keys.sort_unstable();
        keys.dedup();
        allow(&keys)?;
    }
    let reader =
        table.require("type", "one, such as type = \"linear\"")?.choice("types", &TYPES)?;
    allow(reader.keys)?;
    Ok(reader)
}
