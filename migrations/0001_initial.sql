-- Times are milliseconds since the Unix epoch. Columns of JSON hold the Rust type named beside them.

CREATE TABLE jobs (
    id              INTEGER PRIMARY KEY,
    idempotency_key TEXT UNIQUE,
    submitted_at    INTEGER NOT NULL,
    ended_at        INTEGER,
    -- It has ended and has no worker left, so the state machine no longer needs it.
    retired         INTEGER NOT NULL DEFAULT 0,
    program         TEXT NOT NULL, -- Program
    -- The submitter's. It may hold secrets, so it is dropped when the job retires.
    environment     TEXT,
    record          TEXT NOT NULL  -- cluster::Job
) STRICT;

CREATE INDEX live_jobs ON jobs (id) WHERE NOT retired;

CREATE TABLE stretches (
    job      INTEGER NOT NULL REFERENCES jobs,
    start_at INTEGER NOT NULL,
    end_at   INTEGER,
    gpu_type TEXT NOT NULL,
    size     INTEGER NOT NULL,
    gpus     REAL NOT NULL
) STRICT;

CREATE INDEX stretches_by_job ON stretches (job, end_at);

-- A quarter of an hour for each row, or a day once it is old.
CREATE TABLE usage (
    period             INTEGER NOT NULL,
    job                INTEGER NOT NULL, -- 0 for idle devices
    measured_kwh       REAL NOT NULL,
    estimated_kwh      REAL NOT NULL,
    gpu_seconds        REAL NOT NULL,
    cost               REAL NOT NULL,
    co2_kg             REAL NOT NULL,
    kwh_without_price  REAL NOT NULL,
    kwh_without_carbon REAL NOT NULL,
    PRIMARY KEY (period, job)
) STRICT, WITHOUT ROWID;

CREATE TABLE profiles (
    name    TEXT PRIMARY KEY,
    profile TEXT NOT NULL -- profile::Profile
) STRICT;

CREATE TABLE tokens (
    name      TEXT PRIMARY KEY,
    role      TEXT NOT NULL, -- Role
    sha256    BLOB NOT NULL UNIQUE,
    issued_at INTEGER NOT NULL
) STRICT;

-- State that is read and written whole: nodes, signals, signal files, restrictions, the replay.
CREATE TABLE documents (
    name    TEXT PRIMARY KEY,
    content TEXT NOT NULL
) STRICT;
