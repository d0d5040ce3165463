-- A pin also covers its server's instructions. One from before this has none, so they are withheld until accepted.
ALTER TABLE pins
    ADD COLUMN instructions        text, -- as a JSON string
    ADD COLUMN instructions_digest text;
