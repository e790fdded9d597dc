CREATE TABLE orders (tenant text, id text, customer text, cents integer, PRIMARY KEY (tenant, id));
INSERT INTO orders VALUES
    ('acme', '17', 'ann', 2500), ('acme', '18', 'ann', 400), ('globex', '17', 'ann', 900);

-- The stand-in bank's payments.
CREATE TABLE bank (receipt serial, reference text, order_id text, cents integer);
