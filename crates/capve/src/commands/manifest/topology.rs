//! Makes of a Cluster with a topology the objects that Cluster API would, as far as they decide on VMs.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::{
    objects::{items, name},
    schema,
};

const OWN_CLASS: &str = include_str!("../../../../../templates/clusterclass-capve.yaml");

/// A ClusterClass, with the objects among which its templates are.
struct Class {
    spec: Value,
    objects: Vec<Value>,
}

/// What a template is used for. A patch's selector names these.
#[derive(Clone, Copy)]
enum Role<'a> {
    Cluster,
    ControlPlane,
    Workers(&'a Value),
}

/// Adds the objects of each topology to `objects`.
pub fn expand(objects: &mut Vec<Value>) -> Result<()> {
    let mut made = Vec::new();
    for index in 0..objects.len() {
        let cluster = &objects[index];
        if cluster["kind"] != "Cluster" || !cluster["spec"]["topology"].is_object() {
            continue;
        }
        let name = name(cluster).to_owned();
        let parts = Class::of(cluster, objects).and_then(|class| class.objects_of(cluster));
        made.extend(parts.with_context(|| format!("Cluster {name}"))?);
        objects[index]["spec"]["infrastructureRef"] = json!({"name": name});
        objects[index]["spec"]["controlPlaneRef"] =
            json!({"name": format!("{name}-control-plane")});
    }
    objects.extend(made);
    Ok(())
}

/// The schema of each variable of this release's own class, by name.
pub fn own_variable_schemas() -> Result<Map<String, Value>> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(OWN_CLASS)?;
    Ok(variable_schemas(&objects.first().context("the class is empty")?["spec"]))
}

fn variable_schemas(class: &Value) -> Map<String, Value> {
    let mut schemas = Map::new();
    for variable in items(&class["variables"]) {
        let name = variable["name"].as_str().unwrap_or_default();
        schemas.insert(name.to_owned(), variable["schema"]["openAPIV3Schema"].clone());
    }
    schemas
}

impl Class {
    /// The class in the file, or else this release's own.
    fn of(cluster: &Value, in_file: &[Value]) -> Result<Self> {
        let wanted = cluster["spec"]["topology"]["classRef"]["name"].as_str();
        let wanted = wanted.context("it has no spec.topology.classRef.name")?;
        let own: Vec<Value> = serde_saphyr::from_multiple(OWN_CLASS)?;
        for objects in [in_file, &own] {
            let is_it = |it: &&Value| it["kind"] == "ClusterClass" && name(it) == wanted;
            if let Some(class) = objects.iter().find(is_it) {
                return Ok(Self { spec: class["spec"].clone(), objects: objects.to_vec() });
            }
        }
        bail!("the file lacks its ClusterClass {wanted}; add that, with its templates")
    }

    fn objects_of(&self, cluster: &Value) -> Result<Vec<Value>> {
        let topology = &cluster["spec"]["topology"];
        let metadata =
            |name: &str| json!({"name": name, "namespace": cluster["metadata"]["namespace"]});
        let reference = &self.spec["infrastructure"]["templateRef"];
        let template =
            self.patched(reference, Role::Cluster, &self.variables(topology, &Value::Null)?)?;
        let mut objects = vec![json!({
            "apiVersion": template["apiVersion"], "kind": "ProxmoxCluster",
            "metadata": metadata(name(cluster)), "spec": template["spec"]["template"]["spec"],
        })];

        let reference = &self.spec["controlPlane"]["machineInfrastructure"]["templateRef"];
        let mut sets =
            vec![("control-plane", &topology["controlPlane"], Role::ControlPlane, reference)];
        for pool in items(&topology["workers"]["machineDeployments"]) {
            let mut classes = items(&self.spec["workers"]["machineDeployments"]);
            let class = classes.find(|class| class["class"] == pool["class"]);
            let class = class
                .with_context(|| format!("its class has no worker class {}", pool["class"]))?;
            let pool_name = pool["name"].as_str().context("a MachineDeployment has no name")?;
            sets.push((
                pool_name,
                pool,
                Role::Workers(&pool["class"]),
                &class["infrastructure"]["templateRef"],
            ));
        }
        for (suffix, set, role, reference) in sets {
            let set_name = format!("{}-{suffix}", name(cluster));
            let variables =
                self.variables(topology, set).with_context(|| format!("in {suffix}"))?;
            let mut template = self.patched(reference, role, &variables)?;
            template["metadata"] = metadata(&set_name);
            let machine = json!({
                "metadata": set["metadata"],
                "spec": {
                    "version": topology["version"], "failureDomain": set["failureDomain"],
                    "infrastructureRef": {"kind": template["kind"], "name": set_name},
                },
            });
            let (kind, key) = match role {
                Role::Workers(_) => ("MachineDeployment", "template"),
                _ => ("ControlPlane", "machineTemplate"),
            };
            let spec = json!({
                "clusterName": name(cluster), "version": topology["version"], "replicas": set["replicas"], key: machine,
            });
            objects.extend([
                template,
                json!({"kind": kind, "metadata": metadata(&set_name), "spec": spec}),
            ]);
        }
        Ok(objects)
    }

    /// The variables of `topology` by name, with the overrides of `set` and the class's defaults.
    fn variables(&self, topology: &Value, set: &Value) -> Result<Value> {
        let (schemas, mut values) = (variable_schemas(&self.spec), Map::new());
        let required = items(&self.spec["variables"]).filter(|it| it["required"] == true);
        let required = Vec::from_iter(required.map(|variable| &variable["name"]));
        for variable in items(&topology["variables"]).chain(items(&set["variables"]["overrides"])) {
            let name = variable["name"].as_str().unwrap_or_default();
            ensure!(
                schemas.contains_key(name),
                "its class has no variable {name}, but has {}",
                Vec::from_iter(schemas.keys().map(String::as_str)).join(", ")
            );
            values.insert(name.to_owned(), variable["value"].clone());
        }
        let schema = json!({"type": "object", "properties": schemas, "required": required});
        schema::default_and_validate(&schema, values.into()).context("its variables")
    }

    /// The template that `reference` names, with the patches for its `role` applied.
    fn patched(&self, reference: &Value, role: Role, variables: &Value) -> Result<Value> {
        let is_it = |it: &&Value| it["kind"] == reference["kind"] && reference["name"] == name(it);
        let mut template = self.objects.iter().find(is_it).cloned().with_context(|| {
            format!("the file lacks its class's {} {}", reference["kind"], reference["name"])
        })?;
        for patch in items(&self.spec["patches"]) {
            apply(patch, &mut template, role, variables)
                .with_context(|| format!("its class's patch {}", patch["name"]))?;
        }
        Ok(template)
    }
}

const NOT_EVALUATED: &str =
    "only Cluster API can evaluate it; check the objects that it has made instead";

fn apply(patch: &Value, template: &mut Value, role: Role, variables: &Value) -> Result<()> {
    ensure!(patch["external"].is_null(), NOT_EVALUATED);
    for definition in items(&patch["definitions"]) {
        let selector = &definition["selector"];
        if selector["kind"] != template["kind"]
            || !role.is_among(&selector["matchResources"])
            || !is_enabled(patch, variables)?
        {
            continue;
        }
        for operation in items(&definition["jsonPatches"]) {
            let value = match (&operation["valueFrom"], operation["valueFrom"]["variable"].as_str())
            {
                (Value::Null, _) => &operation["value"],
                (_, Some(path)) if !path.starts_with("builtin.") => {
                    lookup(variables, path).with_context(|| format!("{path} is not set"))?
                }
                _ => bail!(NOT_EVALUATED),
            };
            let operation =
                json!({"op": operation["op"], "path": operation["path"], "value": value});
            json_patch::patch(template, &[serde_json::from_value(operation)?])?;
        }
    }
    Ok(())
}

/// Evaluates an `enabledIf` that only asks whether a variable is set, as Go's templates would.
fn is_enabled(patch: &Value, variables: &Value) -> Result<bool> {
    let Some(condition) = patch["enabledIf"].as_str() else { return Ok(true) };
    let path = condition.strip_prefix("{{ if .").and_then(|it| it.strip_suffix(" }}true{{ end }}"));
    let path = path.filter(|path| !path.contains(' ') && !path.starts_with("builtin."));
    let empty = [json!(false), json!(0), json!(""), json!([]), json!({})];
    Ok(lookup(variables, path.context(NOT_EVALUATED)?).is_some_and(|value| !empty.contains(value)))
}

fn lookup<'a>(variables: &'a Value, path: &str) -> Option<&'a Value> {
    variables.pointer(&format!("/{}", path.replace(['.', '['], "/").replace(']', "")))
}

impl Role<'_> {
    fn is_among(self, resources: &Value) -> bool {
        match self {
            Self::Cluster => resources["infrastructureCluster"] == true,
            Self::ControlPlane => resources["controlPlane"] == true,
            Self::Workers(class) => items(&resources["machineDeploymentClass"]["names"])
                .any(|it| it == class || it == "*"),
        }
    }
}
