# frozen_string_literal: true

class CreatePictures < ActiveRecord::Migration[6.1]
  def change
    create_table :pictures do |t|
      t.string :visitor, null: false, index: true
      t.text :prompt, null: false
      t.boolean :premium, null: false, default: false
      t.string :job_id
      t.string :state, null: false, default: "queued"
      t.text :error
      t.timestamps
    end
  end
end
