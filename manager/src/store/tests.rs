//! The store on a real disk.

use ebbtide_proto::StateDir;
use ebbtide_scheduler::energy::{Account, PERIOD, Usage, UsageRow};
use ebbtide_scheduler::{Instant, JobId};
use tempfile::TempDir;

use super::*;

async fn new_store() -> (TempDir, StateFolder, Store) {
    let dir = tempfile::tempdir().unwrap();
    let folder = StateFolder::open(&StateDir::new(dir.path())).unwrap();
    let store = Store::open(&folder).await.unwrap();
    (dir, folder, store)
}

async fn add_usage(store: &Store, rows: std::ops::Range<u32>) {
    let row = |index: u32| UsageRow {
        period: Instant::EPOCH + PERIOD * f64::from(index / 7),
        account: Account::Job(JobId(1 + u64::from(index % 7))),
        during: None,
        usage: Usage { measured_kwh: 0.5, ..Usage::default() },
    };
    store.commit(rows.map(row).map(Write::Usage).collect()).await.unwrap();
}

async fn rows(store: &Store) -> usize {
    store.usage(Instant::DAWN, Instant::NEVER).await.unwrap().len()
}

#[tokio::test]
async fn state_from_a_newer_release_is_refused_by_name() {
    let (_dir, folder, store) = new_store().await;
    let future = "INSERT INTO _sqlx_migrations (version, description, success, checksum, \
                  execution_time) VALUES (9999, 'future', 1, x'00', 0)";
    sqlx::query(future).execute(&store.pool).await.unwrap();
    store.close().await;
    assert!(matches!(Snapshot::open(&folder).await, Err(StoreError::Newer(_))));
    assert!(matches!(Store::open(&folder).await, Err(StoreError::Newer(_))));
}

#[tokio::test]
async fn pages_lose_and_repeat_no_row() {
    let (_dir, _, store) = new_store().await;
    add_usage(&store, 0..2500).await;
    assert_eq!(rows(&store).await, 2500);
    let (from, until) = (Instant::EPOCH + PERIOD * 10.0, Instant::EPOCH + PERIOD * 300.0);
    assert_eq!(store.usage(from, until).await.unwrap().len(), 290 * 7);
}

#[tokio::test]
async fn a_reader_sees_the_last_commit_and_learns_of_a_manager_that_starts() {
    let (_dir, folder, store) = new_store().await;
    add_usage(&store, 0..10).await;
    assert_eq!(rows(&Snapshot::open(&folder).await.unwrap().store).await, 10);
    add_usage(&store, 10..20).await;
    store.close().await;

    let snapshot = Snapshot::open(&folder).await.unwrap();
    assert_eq!(rows(&snapshot.store).await, 20);
    snapshot.confirm().unwrap();
    let store = Store::open(&folder).await.unwrap();
    add_usage(&store, 20..30).await;
    assert!(matches!(snapshot.confirm(), Err(StoreError::Changed)));
    snapshot.store.close().await;
    assert_eq!(rows(&Snapshot::open(&folder).await.unwrap().store).await, 30);
}

#[tokio::test]
async fn a_manager_that_wakes_behind_the_fence_changes_nothing() {
    let (_dir, folder, frozen) = new_store().await;
    add_usage(&frozen, 0..10).await;
    fence(&folder).unwrap();
    let successor = Store::open(&folder).await.unwrap();
    add_usage(&successor, 10..20).await;
    add_usage(&frozen, 100..3000).await;
    frozen.close().await;
    assert_eq!(rows(&Snapshot::open(&folder).await.unwrap().store).await, 20);
}

#[tokio::test]
async fn a_backup_that_is_made_amid_commits_holds_whole_ones() {
    let (_dir, folder, store) = new_store().await;
    add_usage(&store, 0..1000).await;
    let commits = async {
        for start in (1000..20_000).step_by(1000) {
            add_usage(&store, start..start + 1000).await;
        }
    };
    tokio::join!(store.back_up(), commits).0.unwrap();
    store.close().await;
    restore(&folder, Some(&backups(&folder)[0].path)).await.unwrap();
    let restored = rows(&Store::open(&folder).await.unwrap()).await;
    assert!(restored >= 1000 && restored.is_multiple_of(1000), "{restored}");
}

#[tokio::test]
async fn damage_deep_in_the_history_is_found_and_displaces_no_backup() {
    let (_dir, folder, store) = new_store().await;
    add_usage(&store, 0..20_000).await;
    store.back_up().await.unwrap();
    store.close().await;
    let mut bytes = fs::read(folder.database()).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle..middle + 8192].fill(0);
    fs::write(folder.database(), bytes).unwrap();

    let store = Store::open(&folder).await.unwrap();
    let message = store.back_up().await.unwrap_err().to_string();
    assert!(message.contains("state.db is damaged") && message.contains("ebbtide restore"));
    store.close().await;
    assert!(restore(&folder, None).await.unwrap().set_aside.is_some());
    assert_eq!(rows(&Store::open(&folder).await.unwrap()).await, 20_000);
}

#[tokio::test]
async fn a_record_that_cannot_be_read_is_damage_too() {
    for damage in [
        "INSERT INTO documents VALUES ('drained', '[')",
        "INSERT INTO documents VALUES ('nodes', '[{}]')",
        "INSERT INTO restrictions (restriction) VALUES ('{}')",
        "INSERT INTO signal_files VALUES (1, '7')",
    ] {
        let (_dir, folder, store) = new_store().await;
        store.back_up().await.unwrap();
        sqlx::query(damage).execute(&store.pool).await.unwrap();
        assert!(store.back_up().await.unwrap_err().to_string().contains("is damaged"), "{damage}");
        store.close().await;
        restore(&folder, None).await.unwrap();
        Store::open(&folder).await.unwrap().check().await.unwrap();
    }
}

#[tokio::test]
async fn a_migration_that_meets_damage_names_it_and_changes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let folder = StateFolder::open(&StateDir::new(dir.path())).unwrap();
    let open = async || Store::connect(&folder, writable(&folder.database())).await.unwrap();
    let first = open().await;
    MIGRATIONS.run_to(1, &first.pool).await.unwrap();
    let damage = sqlx::query("INSERT INTO documents VALUES ('signals', '{')");
    damage.execute(&first.pool).await.unwrap();
    first.close().await;

    let message = Store::open(&folder).await.err().unwrap().to_string();
    assert!(message.contains("state.db is damaged"), "{message}");
    let applied = sqlx::query_as("SELECT version FROM _sqlx_migrations");
    assert_eq!(open().await.fetch::<(i64,)>(applied).await.unwrap(), [(1,)]);
}

#[tokio::test]
async fn without_its_file_the_last_job_id_is_that_of_the_jobs_folders() {
    let (dir, folder, _store) = new_store().await;
    for name in ["logs/7", "checkpoints/12", "checkpoints/mine"] {
        fs::create_dir_all(dir.path().join(name)).unwrap();
    }
    assert_eq!(folder.last_job_id(), JobId(12));
}

#[tokio::test]
async fn a_store_that_has_lost_its_log_is_refused_until_it_is_restored() {
    let (_dir, folder, store) = new_store().await;
    add_usage(&store, 0..10).await;
    store.close().await;
    let (without_log, store) =
        (fs::read(folder.database()).unwrap(), Store::open(&folder).await.unwrap());
    add_usage(&store, 10..20).await;
    store.close().await;
    fs::write(folder.database(), without_log).unwrap();

    for error in [Snapshot::open(&folder).await.err(), Store::open(&folder).await.err()] {
        assert!(error.unwrap().to_string().contains("lacks its last commits, 1 in all"));
    }
    restore(&folder, None).await.unwrap();
    assert_eq!(rows(&Store::open(&folder).await.unwrap()).await, 10);
}
