//! Compares a recorded reply with the simulator's. All must be equal but for what is listed here.

use std::{collections::BTreeSet, sync::LazyLock};

use regex::Regex;
use serde_json::{Map, Value, json};

/// Fields that differ from one host or moment to the next. Only their JSON types must agree.
const VARYING: &str = "digest ticket CSRFPreventionToken repoid fingerprint ip upid pid pstart \
    starttime endtime mem maxdisk disk total used avail";

/// Fields that CAPVE does not read, and that the simulator may leave out.
const UNREAD: [&str; 4] = [
    // Usage figures, and what else describes a running process.
    "cpu mem memhost disk maxdisk diskread diskwrite netin netout uptime used used_fraction nics pid \
     clipboard agent serial pressurecpufull pressurecpusome pressureiofull pressureiosome \
     pressurememoryfull pressurememorysome",
    // Details of a host, its bridges and its certificates.
    "cgroup-mode level ssl_fingerprint address autostart bridge_fd bridge_ports bridge_stp cidr families \
     method method6 netmask priority issuer notafter notbefore public-key-bits public-key-type san subject",
    // Details of a file, and of storage.cfg and a log as a whole.
    "ctime parent digest total",
    // The recorded HA manager had no agent on the nodes, so its states are not those of a real one.
    "state group",
];

/// Texts that are random or tell the time, and what stands for them.
static RANDOM: LazyLock<[(Regex, &str); 6]> = LazyLock::new(|| {
    [
        ("^UPID:.*", "UPID"),
        ("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID"),
        ("BC:24:11(:[0-9A-F]{2}){3}", "MAC"),
        (r"ctime=\d+", "ctime=TIME"),
        (r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "TIME"),
        (r"tmp_dwnl\.\d+", "tmp_dwnl.PID"),
    ]
    .map(|(pattern, stand_in)| (Regex::new(pattern).unwrap(), stand_in))
});

/// The fields that tell the entries of a list apart. The order of most lists varies.
const IDENTITIES: [&str; 9] =
    ["volid", "key", "filename", "iface", "sid", "rule", "group", "id", "storage"];

pub fn differences(recorded: &Value, simulated: &Value) -> Vec<String> {
    let [mut real, mut ours] = [recorded, simulated].map(|reply| {
        json!({"status": reply["status"], "reason": reply["reason"], "body": reply["body"], "task": reply["task"]})
    });
    real["task"].as_object_mut().map(|task| task.remove("ms"));
    let path = recorded["path"].as_str().unwrap();
    if recorded["status"] == 200 {
        drop_unrecorded(path, &mut real["body"]["data"], &mut ours["body"]["data"]);
    }
    let is_config = path.ends_with("/config");
    let mut comparison = Comparison { is_config, found: Vec::new() };
    comparison.compare("", &real, &ours);
    comparison.found
}

/// Removes what stems from outside the recording, or from programs that are not Proxmox's.
fn drop_unrecorded(path: &str, real: &mut Value, ours: &mut Value) {
    if path.ends_with("/log") {
        // wget's chatter differs, so each other line of ours must be among the recorded ones.
        let [real_lines, our_lines] = [&*real, &*ours].map(|log| {
            Vec::from_iter(
                log.as_array().unwrap().iter().map(|line| plain(line["t"].as_str().unwrap())),
            )
        });
        let invented =
            our_lines.iter().filter(|line| !real_lines.contains(line) && !line.contains('%'));
        *ours = json!({"invented": Vec::from_iter(invented), "last": our_lines.last()});
        *real = json!({"invented": [], "last": real_lines.last()});
    } else if path == "/cluster/tasks" {
        // Older tasks of the host fill the recorded list, so only the newest are compared.
        for list in [real, ours] {
            list.as_array_mut().unwrap().retain(|task| task["id"] == "211");
        }
    } else if path.ends_with("/certificates/info") {
        // The certificates themselves were left out of the recording.
        ours.as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|it| drop(it.as_object_mut().unwrap().remove("pem")));
    } else if path == "/access/permissions" {
        // Another user of the 8.4 host had rights there.
        real.as_object_mut().unwrap().remove("/sdn/zones/localnetwork/vmbr1");
    } else if let Some(files) = real.as_array_mut().filter(|_| path.ends_with("/content")) {
        // Our vmdk is only a header.
        for file in
            files.iter_mut().chain(ours.as_array_mut().unwrap()).filter(|it| it["format"] == "vmdk")
        {
            file["size"] = json!(0);
        }
    }
}

fn plain(text: &str) -> String {
    RANDOM.iter().fold(text.to_owned(), |text, (random, stand_in)| {
        random.replace_all(&text, *stand_in).into()
    })
}

fn is_among(words: &str, field: &str) -> bool {
    words.split_whitespace().any(|word| word == field)
}

fn by_identity(list: &[Value]) -> Map<String, Value> {
    let entries = list.iter().enumerate().map(|(place, entry)| {
        let identity = IDENTITIES.iter().find_map(|field| entry[field].as_str());
        let name = identity.map_or(place.to_string(), String::from);
        (format!("[{name} {}]", entry["type"].as_str().unwrap_or_default()), entry.clone())
    });
    entries.collect()
}

struct Comparison {
    /// A VM's config may lack nothing, though it has keys with the names of unread fields.
    is_config: bool,
    found: Vec<String>,
}

impl Comparison {
    fn compare(&mut self, place: &str, real: &Value, ours: &Value) {
        let field = place.rsplit('.').next().unwrap_or_default();
        let agree = match (real, ours) {
            (Value::Object(real), Value::Object(ours)) => {
                return self.compare_fields(place, real, ours);
            }
            (Value::Array(real), Value::Array(ours)) => {
                return self.compare_fields(place, &by_identity(real), &by_identity(ours));
            }
            // The recorded nodes had a little less memory than their set-up says.
            _ if is_among(VARYING, field)
                || place.contains("[digest ")
                || (field == "maxmem" && place.contains("node]")) =>
            {
                std::mem::discriminant(real) == std::mem::discriminant(ours)
            }
            // A storage's content types are a Perl hash's keys.
            (Value::String(real), Value::String(ours)) if field == "content" => {
                let [real, ours] = [real, ours].map(|list| BTreeSet::from_iter(list.split(',')));
                real == ours
            }
            (Value::String(real), Value::String(ours)) => plain(real) == plain(ours),
            _ => real == ours,
        };
        if !agree {
            self.found.push(format!("{place} was {real}, and is {ours}"));
        }
    }

    fn compare_fields(
        &mut self,
        place: &str,
        real: &Map<String, Value>,
        ours: &Map<String, Value>,
    ) {
        for (field, value) in real {
            match ours.get(field) {
                Some(our_value) => self.compare(&format!("{place}.{field}"), value, our_value),
                None if !self.is_config && UNREAD.iter().any(|words| is_among(words, field)) => {}
                None => self.found.push(format!("{place}.{field} was {value}, and is missing")),
            }
        }
        for (field, value) in ours.iter().filter(|(field, _)| !real.contains_key(*field)) {
            self.found.push(format!("{place}.{field} was missing, and is {value}"));
        }
    }
}
