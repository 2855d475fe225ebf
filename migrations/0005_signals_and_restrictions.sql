-- What became of each file that is listed, in the order of reading.
CREATE TABLE signal_files (
    id     INTEGER PRIMARY KEY,
    record TEXT NOT NULL -- FileRecord
) STRICT;

-- One series of one file. The signals in force are these, laid over each other in the order of reading.
CREATE TABLE signal_values (
    id       INTEGER PRIMARY KEY,
    file     TEXT NOT NULL,
    modified INTEGER, -- Of a file in the watched folder
    read_at  INTEGER NOT NULL,
    signal   TEXT NOT NULL -- Signal
) STRICT;

-- Every restriction that has been in force.
CREATE TABLE restrictions (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    restriction TEXT NOT NULL, -- Restriction
    file        TEXT,
    added_at    INTEGER, -- For those of the first release, the time of the upgrade
    removed_at  INTEGER  -- When it was lifted, or found to be over
) STRICT;

CREATE INDEX current_restrictions ON restrictions (id) WHERE removed_at IS NULL;

INSERT INTO signal_files
SELECT file.key + 1, file.value FROM documents, json_each(content) AS file
WHERE name = 'signal_files';

-- The first release merged all files, so their values cannot be told apart.
INSERT INTO signal_values (file, read_at, signal)
SELECT iif(kind.key = 'price', 'earlier prices', 'earlier carbon'),
    (SELECT coalesce(max(record ->> 'read_at'), 0) FROM signal_files), kind.value
FROM documents, json_each(content) AS kind
WHERE name = 'signals' AND kind.value NOT NULL;

INSERT INTO sqlite_sequence
SELECT 'restrictions', content ->> 'last_id' FROM documents WHERE name = 'restrictions';

INSERT INTO restrictions (id, restriction, file, added_at)
SELECT entry.value ->> 'id', entry.value -> 'restriction', entry.value ->> 'file', unixepoch() * 1000
FROM documents, json_each(content, '$.entries') AS entry
WHERE name = 'restrictions';

DELETE FROM documents WHERE name IN ('signals', 'signal_files', 'restrictions');
