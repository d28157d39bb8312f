use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::MutexGuard;
use tempfile::TempDir;

use super::mock::{MockHub, State, sha256};
use super::settings::HubSettings;
use super::{HubModel, client, snapshot};
use crate::api::Result;

const WEIGHTS: &str = "0123456789abcdef";

struct Fixture {
    hub: MockHub,
    settings: HubSettings,
    home: TempDir,
}

impl Fixture {
    fn new() -> Self {
        let (hub, home) = (MockHub::start(), tempfile::tempdir().unwrap());
        let variable = |name: &str| match name {
            "HF_ENDPOINT" => Some(format!("http://{}/", hub.address)),
            "HF_TOKEN" => Some("secret".into()),
            "HF_HUB_DISABLE_PROGRESS_BARS" => Some("1".into()),
            _ => None,
        };
        let settings = HubSettings::read(variable, Some(home.path().into())).unwrap();
        let fixture = Self { hub, settings: HubSettings { retry_pause: Duration::ZERO, ..settings }, home };
        let files = [
            ("config.json", "{}"),
            ("tokenizer.json", "tokens"),
            ("chat_template.jinja", "chat"),
            ("model.safetensors", WEIGHTS),
            ("pytorch_model.bin", "pickle"),
        ];
        fixture.hub().files = files.map(|(name, contents)| (name, contents.to_owned())).into();
        fixture.hub().commit = "a".repeat(40);
        fixture
    }

    fn hub(&self) -> MutexGuard<'_, State> {
        self.hub.state.lock()
    }

    fn fetch_at(&self, revision: &str) -> Result<PathBuf> {
        snapshot::fetch_with(&HubModel::parse(&format!("hf:org/tiny@{revision}")).unwrap()?, &self.settings)
    }

    fn fetch(&self) -> Result<PathBuf> {
        self.fetch_at("main")
    }

    fn repo(&self) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--org--tiny")
    }

    fn requests_with(&self, text: &str) -> usize {
        self.hub().requests.iter().filter(|request| request.contains(text)).count()
    }

    #[track_caller]
    fn assert_fails_with(&self, cause: &str) {
        let error = self.fetch().unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn needed_files_land_in_the_shared_layout() {
    let fixture = Fixture::new();
    let (folder, commit) = (fixture.fetch_at("refs/pr/1").unwrap(), "a".repeat(40));
    assert_eq!(folder, fixture.repo().join("snapshots").join(&commit));
    assert_eq!(
        names_in(&folder),
        ["chat_template.jinja", "config.json", "model.safetensors", "tokenizer.json"]
    );
    let blob = Path::new("../../blobs").join(sha256(WEIGHTS));
    assert_eq!(fs::read_link(folder.join("model.safetensors")).unwrap(), blob);
    assert_eq!(fs::read_to_string(fixture.repo().join("refs/refs/pr/1")).unwrap(), commit);
    assert_eq!(fixture.requests_with("/resolve/refs%2fpr%2f1/"), 1);
}

#[test]
fn token_goes_to_the_hub_and_not_to_its_storage() {
    let fixture = Fixture::new();
    fixture.fetch().unwrap();
    assert_eq!(fixture.requests_with("/storage/"), 1);
    for request in &fixture.hub().requests {
        assert_eq!(request.contains("bearer secret"), !request.contains("/storage/"), "{request}");
    }
}

#[test]
fn token_may_follow_a_mirror_to_the_hub_itself() {
    let is_hub = |url| client::is_hub(url, "https://mirror.example");
    assert!(
        ["https://MIRROR.example:443/a", "https://huggingface.co/a", "https://hf.co/a"].map(is_hub)
            == [true; 3]
    );
    for url in ["http://huggingface.co/a", "https://cdn.hf.co/a", "https://mirror.example:8/a", "/a"] {
        assert!(!is_hub(url), "{url}");
    }
}

#[test]
fn cached_commit_needs_no_request_and_a_new_one_reuses_blobs() {
    let fixture = Fixture::new();
    let first = fixture.fetch().unwrap();
    fixture.hub().requests.clear();
    assert_eq!(fixture.fetch_at(&"a".repeat(40)).unwrap(), first);
    assert!(fixture.hub().requests.is_empty());

    fixture.hub().commit = "b".repeat(40);
    assert_ne!(fixture.fetch().unwrap(), first);
    assert_eq!(fixture.requests_with("get /"), 0);
}

#[test]
fn cache_serves_when_offline_or_when_an_update_fails() {
    let mut fixture = Fixture::new();
    fixture.settings.offline = true;
    fixture.assert_fails_with("HF_HUB_OFFLINE");
    assert!(fixture.hub().requests.is_empty());
    fixture.settings.offline = false;
    let folder = fixture.fetch().unwrap();

    fixture.hub().commit = "b".repeat(40);
    fixture.hub().files.insert("model.safetensors", "newer".into());
    fixture.hub().corrupts = true;
    assert_eq!(fixture.fetch().unwrap(), folder);
    fixture.hub().refusal = Some((503, ""));
    assert_eq!(fixture.fetch().unwrap(), folder);
    fixture.settings.offline = true;
    assert_eq!(fixture.fetch().unwrap(), folder);
}

#[test]
fn silent_hub_times_out_and_the_cache_serves() {
    let mut fixture = Fixture::new();
    let folder = fixture.fetch().unwrap();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    fixture.settings.endpoint = format!("http://{}", silent.local_addr().unwrap());
    fixture.settings.etag_timeout = Duration::from_millis(20);
    assert_eq!(fixture.fetch().unwrap(), folder);
}

#[test]
fn broken_transfer_resumes_or_starts_again() {
    for ignores_ranges in [false, true] {
        let fixture = Fixture::new();
        fixture.hub().cuts = 1;
        fixture.hub().ignores_ranges = ignores_ranges;
        assert_eq!(fs::read_to_string(fixture.fetch().unwrap().join("model.safetensors")).unwrap(), WEIGHTS);
        assert_eq!([fixture.requests_with("/storage/"), fixture.requests_with("range: bytes=8-")], [2, 2]);
    }
}

#[test]
fn resending_the_same_bytes_is_no_progress() {
    let fixture = Fixture::new();
    fixture.hub().cuts = 99;
    fixture.hub().ignores_ranges = true;
    fixture.assert_fails_with("cannot download");
    assert_eq!(fixture.requests_with("/storage/"), 7);
}

#[test]
fn damaged_weights_never_get_their_name() {
    for (cuts, corrupts, cause) in [(99, false, "cannot download"), (0, true, "expected SHA-256")] {
        let fixture = Fixture::new();
        fixture.hub().cuts = cuts;
        fixture.hub().corrupts = corrupts;
        fixture.assert_fails_with(cause);
        assert!(!fixture.repo().join("blobs").join(sha256(WEIGHTS)).exists());
        assert!(!fixture.repo().join("refs/main").exists());
    }
}

#[test]
fn simultaneous_fetches_download_and_repair_once() {
    let fixture = Fixture::new();
    let weights = || fixture.fetch().unwrap().join("model.safetensors");
    for downloads in [1, 2] {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert_eq!(fs::read_to_string(weights()).unwrap(), WEIGHTS));
            }
        });
        assert_eq!(fixture.requests_with("/storage/"), downloads);
        fs::write(weights(), "damaged").unwrap();
    }
}

#[test]
fn shards_follow_the_index() {
    let fixture = Fixture::new();
    let list = |second: &str| {
        let index = serde_json::json!({"weight_map": {"a": "1.safetensors", "b": second}});
        let mut hub = fixture.hub();
        hub.files.insert("model.safetensors.index.json", index.to_string());
        hub.commit = sha256(second)[..40].into();
    };
    fixture.hub().files.remove("model.safetensors");
    fixture.assert_fails_with("neither model.safetensors nor");

    fixture.hub().files.extend([("1.safetensors", "one".into()), ("2.safetensors", "two".into())]);
    list("../2.safetensors");
    fixture.assert_fails_with("expected a safetensors file of the repository");
    list("3.safetensors");
    fixture.assert_fails_with("no 3.safetensors");
    list("2.safetensors");
    assert_eq!(fs::read_to_string(fixture.fetch().unwrap().join("2.safetensors")).unwrap(), "two");
}

#[test]
fn refusals_name_their_cause() {
    let fixture = Fixture::new();
    for (status, code, cause) in [
        (401, "RepoNotFound", "no such model"),
        (403, "GatedRepo", "gated"),
        (404, "RevisionNotFound", "no such branch"),
        (404, "EntryNotFound", "no config.json"),
        (503, "", "503"),
    ] {
        fixture.hub().refusal = Some((status, code));
        fixture.assert_fails_with(cause);
    }
}

#[test]
fn an_unsupported_architecture_is_refused_before_its_weights_are_fetched() {
    let fixture = Fixture::new();
    fixture.hub().files.insert("config.json", r#"{"model_type": "mamba"}"#.into());
    fixture.assert_fails_with("mamba is not supported");
    assert_eq!(fixture.requests_with("model.safetensors"), 0);
}
