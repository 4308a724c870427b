//! Makes of a Cluster with a topology the objects that Cluster API would, as far as they decide on VMs.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::{
    go_template::{self, NOT_EVALUATED},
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
        let parts = objects_of(cluster, objects);
        made.extend(parts.with_context(|| format!("Cluster {name}"))?);
        objects[index]["spec"]["infrastructureRef"] = json!({"name": name});
        objects[index]["spec"]["controlPlaneRef"] =
            json!({"name": format!("{name}-control-plane")});
    }
    objects.extend(made);
    Ok(())
}

/// The ProxmoxCluster of `cluster`, followed by a machine template and its owner for the control
/// plane and for each MachineDeployment. Its class is among `objects`.
pub fn objects_of(cluster: &Value, objects: &[Value]) -> Result<Vec<Value>> {
    Class::of(cluster, objects)?.objects_of(cluster)
}

/// The name of the class of `cluster`, in either version of Cluster API's kinds.
pub fn class_name(cluster: &Value) -> Option<&str> {
    let topology = &cluster["spec"]["topology"];
    topology["classRef"]["name"].as_str().or(topology["class"].as_str())
}

/// The reference to a template in a `part` of a class, in either version.
pub fn reference_in(part: &Value) -> &Value {
    part.get("templateRef").unwrap_or(&part["ref"])
}

/// The reference to the machine template of a worker class, in either version.
pub fn worker_reference(class: &Value) -> &Value {
    reference_in(class.get("infrastructure").unwrap_or(&class["template"]["infrastructure"]))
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
        let wanted = class_name(cluster).context("it has no spec.topology.classRef.name")?;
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
        let reference = reference_in(&self.spec["infrastructure"]);
        let variables = self.variables(cluster, &Value::Null, Role::Cluster)?;
        let template = self.patched(reference, Role::Cluster, &variables)?;
        let mut objects = vec![json!({
            "apiVersion": template["apiVersion"], "kind": "ProxmoxCluster",
            "metadata": metadata(name(cluster)), "spec": template["spec"]["template"]["spec"],
        })];

        let mut sets = Vec::new();
        let reference = reference_in(&self.spec["controlPlane"]["machineInfrastructure"]);
        if !reference.is_null() {
            sets.push(("control-plane", &topology["controlPlane"], Role::ControlPlane, reference));
        }
        for pool in items(&topology["workers"]["machineDeployments"]) {
            let mut classes = items(&self.spec["workers"]["machineDeployments"]);
            let class = classes.find(|class| class["class"] == pool["class"]);
            let class = class
                .with_context(|| format!("its class has no worker class {}", pool["class"]))?;
            let pool_name = pool["name"].as_str().context("a MachineDeployment has no name")?;
            sets.push((pool_name, pool, Role::Workers(&pool["class"]), worker_reference(class)));
        }
        for (suffix, set, role, reference) in sets {
            let set_name = format!("{}-{suffix}", name(cluster));
            let variables =
                self.variables(cluster, set, role).with_context(|| format!("in {suffix}"))?;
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

    /// The variables of `cluster` by name, with the overrides of `set` and the class's defaults.
    fn variables(&self, cluster: &Value, set: &Value, role: Role) -> Result<Value> {
        let topology = &cluster["spec"]["topology"];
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
        let mut variables =
            schema::default_and_validate(&schema, values.into()).context("its variables")?;
        let (builtin, version) = (&mut variables["builtin"], &topology["version"]);
        builtin["cluster"] = json!({"name": name(cluster), "topology": {"version": version}});
        match role {
            Role::Cluster => {}
            Role::ControlPlane => builtin["controlPlane"] = json!({"version": version}),
            Role::Workers(class) => {
                builtin["machineDeployment"] =
                    json!({"version": version, "class": class, "topologyName": set["name"]});
            }
        }
        Ok(variables)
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

fn apply(patch: &Value, template: &mut Value, role: Role, variables: &Value) -> Result<()> {
    ensure!(patch["external"].is_null(), NOT_EVALUATED);
    for definition in items(&patch["definitions"]) {
        let selector = &definition["selector"];
        if selector["kind"] != template["kind"] || !role.is_among(&selector["matchResources"]) {
            continue;
        }
        if let Some(condition) = patch["enabledIf"].as_str()
            && !go_template::holds(condition, variables)?
        {
            continue;
        }
        for operation in items(&definition["jsonPatches"]) {
            let source = &operation["valueFrom"];
            let value = match (source["variable"].as_str(), source["template"].as_str()) {
                (Some(path), _) => go_template::lookup(variables, path)?
                    .with_context(|| format!("{path} is not set"))?
                    .clone(),
                (None, Some(text)) => go_template::render(text, variables)?,
                (None, None) => operation["value"].clone(),
            };
            let operation =
                json!({"op": operation["op"], "path": operation["path"], "value": value});
            json_patch::patch(template, &[serde_json::from_value(operation)?])?;
        }
    }
    Ok(())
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
