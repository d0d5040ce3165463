-- How many of a row's input and output tokens are our estimate, because the provider gave no count.
ALTER TABLE usage ADD COLUMN estimated_tokens bigint NOT NULL DEFAULT 0;
