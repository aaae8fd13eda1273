# frozen_string_literal: true

# The two tables that Active Storage needs for attachments.
class CreateStorage < ActiveRecord::Migration[6.1]
  def change
    create_table :active_storage_blobs do |t|
      t.string :key, null: false, index: { unique: true }
      t.string :filename, :service_name, :content_type, :checksum
      t.bigint :byte_size
      t.text :metadata
      t.datetime :created_at
    end

    create_table :active_storage_attachments do |t|
      t.string :name, null: false
      t.references :record, null: false, polymorphic: true
      t.references :blob, null: false
      t.datetime :created_at
    end
  end
end
