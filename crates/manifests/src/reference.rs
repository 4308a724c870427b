//! Writes the API reference from the CRDs. A type that several fields share is described once.

use std::collections::{BTreeMap, VecDeque};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps as Schema, JSONSchemaPropsOrArray,
};

const INTRODUCTION: &str = "# API reference

Every kind is in `infrastructure.cluster.x-k8s.io/v1beta1`. All but ProxmoxClusterIdentity, ProxmoxNodeMaintenance and ProxmoxRebalance are namespaced. `kubectl explain` has the same text.
";

/// From this many on, the fields that a section shares with another are named and not repeated.
const MANY_FIELDS: usize = 6;

type Fields = BTreeMap<String, Schema>;

#[derive(Default)]
struct Page<'a> {
    /// The title of each section, whether already written or still queued in `due`.
    titles: Vec<(&'a Fields, String)>,
    due: VecDeque<(&'a Schema, String)>,
}

pub fn render(crds: &[CustomResourceDefinition]) -> String {
    let mut page = Page::default();
    let mut index = String::new();
    let mut sections = String::new();
    for crd in crds {
        let kind = &crd.spec.names.kind;
        let roots = crd
            .spec
            .versions
            .iter()
            .filter_map(|it| it.schema.as_ref()?.open_api_v3_schema.as_ref());
        for root in roots {
            let parts = root.properties.iter().flatten().map(|(name, part)| {
                format!("[{name}]({})", page.link(part, format!("{kind}.{name}")))
            });
            index += &format!(
                "| {kind} | {} | {} |\n",
                Vec::from_iter(parts).join(", "),
                description(root)
            );
        }
        while let Some((schema, title)) = page.due.pop_front() {
            sections += &page.section(schema, &title);
        }
    }
    format!("{INTRODUCTION}\n| Kind | Fields | Is |\n|---|---|---|\n{index}{sections}")
}

impl<'a> Page<'a> {
    /// The link to the section for `object`. If there is none yet, one is queued under `title`.
    fn link(&mut self, object: &'a Schema, title: String) -> String {
        let Some(fields) = &object.properties else { return String::new() };
        let known =
            self.titles.iter().find(|(known, _)| *known == fields).map(|(_, it)| it.clone());
        let title = known.unwrap_or_else(|| {
            self.titles.push((fields, title.clone()));
            self.due.push_back((object, title.clone()));
            title
        });
        anchor(&title)
    }

    fn section(&mut self, object: &'a Schema, title: &str) -> String {
        let (shared, note) = self.shared_fields(object, title);
        let own = object.properties.iter().flatten().filter(|(name, _)| !shared.contains(name));
        let rows = own.map(|(name, field)| {
            let kind = match name.as_str() {
                "conditions" => "[conditions](conditions.md)".to_owned(),
                _ => self.kind(field, format!("{title}.{name}")),
            };
            let is_required = object.required.as_ref().is_some_and(|names| names.contains(name));
            let mark = if is_required { ", required" } else { "" };
            format!("| `{name}` | {kind}{mark} | {} |\n", description(field))
        });
        format!(
            "\n## {title}\n\n| Field | Type | Meaning |\n|---|---|---|\n{}{note}",
            String::from_iter(rows)
        )
    }

    /// The fields that `object` has in common with one earlier section, if they are many, and a
    /// sentence that names them.
    fn shared_fields(&self, object: &'a Schema, title: &str) -> (Vec<&'a String>, String) {
        for (earlier, other) in self.titles.iter().take_while(|(_, other)| other != title) {
            let fields = object.properties.iter().flatten();
            let same = fields.filter(|(name, field)| earlier.get(*name) == Some(*field));
            let names = Vec::from_iter(same.map(|(name, _)| name));
            if names.len() >= MANY_FIELDS {
                let list = Vec::from_iter(names.iter().map(|name| format!("`{name}`"))).join(", ");
                let note = format!(
                    "\nIt also has these fields of [{other}]({}): {list}.\n",
                    anchor(other)
                );
                return (names, note);
            }
        }
        (Vec::new(), String::new())
    }

    fn kind(&mut self, field: &'a Schema, title: String) -> String {
        let name = match field.x_kubernetes_int_or_string {
            Some(true) => return "integer or string".to_owned(),
            _ => field.type_.as_deref().unwrap_or("any"),
        };
        match (&field.items, &field.enum_, (field.minimum, field.maximum)) {
            (Some(JSONSchemaPropsOrArray::Schema(item)), ..) => {
                format!("list of {}", self.kind(item, title))
            }
            (_, Some(values), _) => Vec::from_iter(
                values.iter().map(|it| format!("`{}`", it.0.as_str().unwrap_or_default())),
            )
            .join(", "),
            (.., (Some(least), Some(most))) => format!("{name}, {least} to {most}"),
            (.., (Some(least), None)) if least > 0.0 => format!("{name}, at least {least}"),
            _ if field.properties.is_some() => format!("[object]({})", self.link(field, title)),
            _ if field.additional_properties.is_some() => "map".to_owned(),
            _ => name.to_owned(),
        }
    }
}

fn anchor(title: &str) -> String {
    format!("#{}", title.to_lowercase().replace('.', ""))
}

fn description(schema: &Schema) -> String {
    schema.description.as_deref().unwrap_or_default().replace('\n', " ").replace('|', "\\|")
}
