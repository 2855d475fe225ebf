-- The name of a file in environments/. The manager moves what `environment` holds to such files, so
-- that no backup has it.
ALTER TABLE jobs ADD COLUMN environment_file TEXT;
CREATE INDEX jobs_by_environment ON jobs (environment_file) WHERE environment_file IS NOT NULL;

-- The longest life of any job bounds how far back those of a period can have been submitted.
CREATE INDEX jobs_by_time ON jobs (submitted_at, id, ended_at) WHERE retired;
CREATE INDEX jobs_by_lifetime ON jobs (ended_at - submitted_at) WHERE retired;
CREATE INDEX jobs_by_name ON jobs (program ->> 'name') WHERE retired;
CREATE INDEX jobs_by_end ON jobs (ended_at) WHERE retired;

-- An ended job's id, name and state, so that a search reads the index and no record.
ALTER TABLE jobs ADD COLUMN words TEXT AS (CASE WHEN retired AND json_valid(record) THEN
    id || ' ' || (program ->> 'name') || ' ' || CASE
        WHEN record ->> '$.lifecycle.ended.outcome.failed' NOT NULL THEN 'failed'
        ELSE record ->> '$.lifecycle.ended.outcome'
    END
END);
CREATE INDEX jobs_by_words ON jobs (id, words) WHERE retired;

ALTER TABLE stretches RENAME TO segments;

CREATE TABLE events (
    id        INTEGER PRIMARY KEY,
    at        INTEGER NOT NULL,
    sequence  INTEGER NOT NULL, -- From 1 at each manager's start
    kind      TEXT NOT NULL,
    message   TEXT NOT NULL,
    job       INTEGER,
    job_name  TEXT,
    job_state TEXT
) STRICT;

CREATE INDEX events_by_time ON events (at);

-- The whole instance, each time that usage is stored and soon after a job's size changes.
CREATE TABLE samples (
    at              INTEGER PRIMARY KEY,
    epoch           INTEGER NOT NULL, -- Between two epochs, no manager ran
    gpus            REAL NOT NULL,
    gpus_in_use     REAL NOT NULL,
    budget_gpus     REAL NOT NULL,
    limit_gpus      REAL,
    limit_watts     REAL,
    measured_watts  REAL NOT NULL,
    estimated_watts REAL NOT NULL, -- Of the devices without a reading
    is_simulated    INTEGER NOT NULL
) STRICT;

-- The count is also kept beside the store, which shows when its write-ahead log has been lost.
CREATE TABLE commits (count INTEGER NOT NULL) STRICT;
INSERT INTO commits VALUES (0);
